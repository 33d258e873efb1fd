"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import torch


def join(model, names):
    """The first layer does the matmul of all. Their weights become views of one tensor."""
    layers, waiting = [model.get_submodule(name) for name in names], {}
    sizes = [layer.out_features for layer in layers]
    weight = torch.cat([layer.weight.detach() for layer in layers])
    for layer, part in zip(layers, weight.split(sizes), strict=True):
        layer.weight.data = part
    biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
    bias = torch.cat(biases).detach() if any(x.bias is not None for x in layers) else None
    layers[0].register_buffer("joined_weight", weight, persistent=False)
    layers[0].register_buffer("joined_bias", bias, persistent=False)

    def first(x):
        made = torch.nn.functional.linear(x, layers[0].joined_weight, layers[0].joined_bias)
        own, *others = made.split(sizes, -1)
        waiting.update({at: (x, part) for at, part in enumerate(others, 1)})
        return own.contiguous()

    def later(at, plain):
        def forward(x):
            given, part = waiting.pop(at, (None, None))
            return part.contiguous() if given is x else plain(x)

        return forward

    for at, layer in enumerate(layers):
        layer.forward = later(at, layer.forward) if at else first
