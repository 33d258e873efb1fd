"""Autograd's backward pass in Python. Its engine would ask a GPU that is not there for streams."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import traceback as fx_traceback


def run_backward(engine: Any, outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the call of the engine that `torch.autograd.grad` makes."""
    if all(output.is_cpu for output in outputs):
        return engine(outputs, seeds, *args, **kwargs)
    _, create_graph, inputs, *_ = args
    return gradients_of(outputs, seeds, inputs, create_graph)


def gradients_of(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool
) -> tuple[Tensor | None, ...]:
    gradients: dict[Any, dict[int, Tensor]] = {}

    def pass_on(node: Any, position: int, gradient: Tensor) -> None:
        like, own = node._input_metadata[position], gradients.setdefault(node, {})
        fits = tuple(gradient.shape) == tuple(like.shape)
        gradient = (gradient if fits else gradient.sum_to_size(like.shape)).to(like.dtype)
        own[position] = own[position] + gradient if position in own else gradient

    wanted, done = [get_gradient_edge(tensor) for tensor in inputs], set[Any]()
    with torch.set_grad_enabled(create_graph):
        for output, seed in zip(outputs, seeds, strict=True):
            pass_on(*get_gradient_edge(output)[:2], seed)
        # A node is made after all those that it passes gradients to.
        while waiting := [node for node in gradients if node not in done and node.next_functions]:
            done.add(node := max(waiting, key=lambda each: each._sequence_nr()))
            with _on_the_line_of(node):
                for (earlier, position), gradient in _applied(node, gradients[node]):
                    if earlier is not None and gradient is not None:
                        pass_on(earlier, position, gradient)
    return tuple(gradients.get(edge.node, {}).get(edge.output_nr) for edge in wanted)


def _applied(node: Any, given: dict[int, Tensor]) -> Iterator[tuple[Any, Tensor | None]]:
    edges: Sequence[Any] = node.next_functions
    forms = node._input_metadata
    arguments = [given.get(at) for at in range(len(forms))]
    if isinstance(node, BackwardCFunction):
        for at, like in enumerate(forms):
            if at not in given:
                arguments[at] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        results = _as_tuple(node.apply(*arguments))
        needed = zip(results, node.needs_input_grad, strict=False)
        real = [edge for edge in edges if edge[0] is not None]
        return zip(real, [result for result, is_needed in needed if is_needed], strict=True)
    return zip(edges, _as_tuple(node(*arguments)), strict=True)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@contextlib.contextmanager
def _on_the_line_of(node: Any) -> Iterator[None]:
    """What AOTAutograd's hooks do, which only the engine calls."""
    fx_traceback.set_stack_trace(node.metadata.get("traceback_", []))
    fx_traceback.set_grad_fn_seq_nr(node._sequence_nr())
    getattr(fx_traceback, "_mark_autograd_backward", lambda: None)()
    try:
        yield
    finally:
        fx_traceback.reset_grad_fn_seq_nr()
        getattr(fx_traceback, "_reset_autograd_backward", lambda: None)()
