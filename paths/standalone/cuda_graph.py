"""`tune` prints this function as it stands, which is why it has no annotations."""
# mypy: allow-untyped-defs

import copy
import threading

import torch


def graphed(function):
    """One CUDA graph for each set of shapes. A replay overwrites its outputs, so each is copied."""
    graphs, lock = {}, threading.Lock()

    def call(*args, **kwargs):
        given = (*args, *kwargs.values())
        key = (*kwargs, *[(x.shape, x.dtype) if torch.is_tensor(x) else repr(x) for x in given])
        with lock, torch.no_grad():
            if key not in graphs:
                held = [x.clone() if torch.is_tensor(x) else x for x in given]
                args, kwargs = held[: len(args)], dict(zip(kwargs, held[len(args) :], strict=True))
                first, graph = function(*args, **kwargs), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    graphs[key] = graph, held, function(*args, **kwargs)
                return copy.deepcopy(first)
            graph, held, output = graphs[key]
            for old, new in zip(held, given, strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)
            graph.replay()
            return output.clone() if torch.is_tensor(output) else copy.deepcopy(output)

    return call
