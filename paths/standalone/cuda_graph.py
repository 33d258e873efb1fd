"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import torch


def graphed(function):
    """One CUDA graph for each set of shapes. A call overwrites the last one's outputs."""
    graphs = {}

    def call(*args, **kwargs):
        given = (*args, *kwargs.values())
        key = (*kwargs, *[(x.shape, x.dtype) if torch.is_tensor(x) else x for x in given])
        if key not in graphs:
            held = [x.clone() if torch.is_tensor(x) else x for x in given]
            args, kwargs = held[: len(args)], dict(zip(kwargs, held[len(args) :], strict=True))
            first, graph = function(*args, **kwargs), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                graphs[key] = graph, held, function(*args, **kwargs)
            return first
        graph, held, output = graphs[key]
        for old, new in zip(held, given, strict=True):
            if torch.is_tensor(old):
                old.copy_(new)
        graph.replay()
        return output

    return call
