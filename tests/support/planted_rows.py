"""Rows made from the keys of their JSON."""

import copy


def row_of(kind, model, path, device, dtype, **keys):
    return changed(kind(model=model, path=path, device=device, dtype=dtype), **keys)


def changed(row, **keys):
    row = copy.deepcopy(row)
    for key, value in keys.items():
        getattr(row, key)
        setattr(row, key, value)
    return row
