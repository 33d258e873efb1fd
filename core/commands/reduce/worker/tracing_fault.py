"""For a fault in tracing: the first line whose value in the graph is none that eager computed."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from crosspath.capture.internals import fx_ops
from crosspath.capture.internals.names import in_func_transform
from crosspath.capture.kernel_builder import SourceOp


class LineValues:
    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._in_eager: dict[int, list[tuple[float, float]]] = {}
        self._in_graphs: list[tuple[SourceOp, int, tuple[float, float]]] = []

    def saw_in_eager(self, value: Tensor) -> None:
        self._in_eager.setdefault(value.numel(), []).append(_fingerprint(value))

    def run_graph(self, graph: fx.GraphModule, *inputs: Any) -> Any:
        seen = self._in_graphs

        class Watching(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                value = super().run_node(node)
                if (
                    isinstance(value, Tensor)
                    and node.op.startswith("call")
                    and fx_ops.site_of(node)
                    and not in_func_transform()
                ):
                    origin = fx_ops.origin_of(node)
                    # Only a line's last value has to be one that eager had too.
                    if seen and (seen[-1][0].site, seen[-1][0].module) == (
                        origin.site,
                        origin.module,
                    ):
                        seen.pop()
                    seen.append((origin, value.numel(), _fingerprint(value)))
                return value

        return Watching(graph).run(*inputs)

    def first(self) -> SourceOp | None:
        for origin, count, (size, projection) in self._in_graphs:
            others = self._in_eager.get(count, ())
            gaps = (max(abs(size - a), abs(projection - b)) for a, b in others)
            if math.isfinite(size) and min(gaps, default=math.inf) > self._floor * size:
                return origin
        return None


def _fingerprint(value: Tensor) -> tuple[float, float]:
    """Its norm, and its projection on one fixed direction."""
    flat = (
        value.detach()
        .to_dense()
        .real.flatten()
        .double()
        .nan_to_num(1e3, 1e4, -1e4)
        .clamp(-1e4, 1e4)
    )
    direction = torch.arange(flat.numel(), dtype=flat.dtype, device=flat.device).square().sin()
    return float(flat.norm()), float(flat @ direction)
