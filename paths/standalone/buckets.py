"""`tune` prints these functions as they stand, which is why they have no annotations."""
# mypy: allow-untyped-defs

import torch


def padded(args, kwargs, names, plans):
    """Also returns where to cut the outputs. A size past the last bucket stays as it is."""
    given, cuts = dict(zip(names, args, strict=False), **kwargs), []
    for inputs, outputs, sizes in plans:
        (size,) = {given[name].shape[axis] for name, axis in inputs}
        if more := next((bucket - size for bucket in sizes if bucket >= size), 0):
            for name, axis in inputs:
                widths = [0, 0] * (given[name].ndim - axis - 1) + [0, more]
                given[name] = torch.nn.functional.pad(given[name], widths)
            cuts += [(position, axis, size) for position, axis in outputs]
    first = [given[name] for name in names[: len(args)]]
    return first, {name: given[name] for name in kwargs}, cuts


def bucketed(function, names, plans):
    """A plan is one dimension: its axes in the arguments and in the outputs, and its buckets."""
    trees = torch.utils._pytree

    def call(*args, **kwargs):
        args, kwargs, cuts = padded(args, kwargs, names, plans)
        output = function(*args, **kwargs)
        if not cuts:
            return output
        leaves, tree = trees.tree_flatten(output)
        arrays = [at for at, leaf in enumerate(leaves) if hasattr(leaf, "shape")]
        for position, axis, size in cuts:
            leaves[arrays[position]] = leaves[arrays[position]][
                (*[slice(None)] * axis, slice(size))
            ]
        return trees.tree_unflatten(leaves, tree)

    return call
