"""The knob `cuda-graph`: a session that replays each shape's kernels as one graph."""

from functools import partial
from typing import Any

import onnxruntime as ort

from crosspath.capture.kernels import launches
from crosspath.paths.contract import (
    Inputs,
    KernelCount,
    KernelListing,
    NotMeasured,
    Target,
    Unsupported,
    Workload,
)
from crosspath.paths.export import dynamic_shapes
from crosspath.paths.onnx.session import Bound, Onnx, run_options


class Replayed(Onnx):
    """A CUDA graph has its addresses written into it, so each shape has buffers that it keeps."""

    def __init__(self, workload: Workload, target: Target) -> None:
        if workload.effects.state or workload.effects.inputs:
            raise Unsupported("its CUDA graph cannot carry state, or an input that changes")
        self._by_shapes: dict[Any, Bound] | None = None
        super().__init__(workload, target)
        self._by_shapes = {}

    def bind(self, inputs: Inputs) -> Bound:
        new = super().bind(inputs)
        if self._by_shapes is None:  # a session is being tried
            return new
        kept = self._by_shapes.setdefault(dynamic_shapes.shapes_of(inputs), new)
        if kept is new:
            self._session.run_with_iobinding(new.binding, self._runs[True])
            forms = [(each.shape(), each.element_type()) for each in new.binding.get_outputs()]
            for (name, memory), form in zip(self._outputs.items(), forms, strict=True):
                own = ort.OrtValue.ortvalue_from_shape_and_type(
                    *form, *self._provider.place(memory)
                )
                new.binding.bind_ortvalue_output(name, own)
            new.runs = {waits: run_options(waits, len(self._by_shapes)) for waits in self._runs}
        else:
            for buffer, value in zip(kept.inputs, new.inputs, strict=True):
                buffer.update_inplace(value)
        return kept

    def count_kernels(self, bound: Bound) -> KernelCount:
        return launches.on_gpu(partial(self.call, bound))

    def gpu_memory(self, bound: Bound) -> tuple[int, str]:
        raise NotMeasured("a replayed graph keeps its buffers in the session that is being timed")

    def kernels(self, bound: Bound, stages: bool) -> KernelListing:
        raise NotMeasured("a replayed graph has no profile of its nodes")
