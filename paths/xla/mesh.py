"""A split model on a JAX mesh: each device runs one rank's graph, under `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from crosspath.capture.internals.collective_ops import NAMESPACE
from crosspath.capture.kernels.hlo_kernels import HloKernels
from crosspath.models.workload.splitting import split_inputs, split_module
from crosspath.paths.contract import (
    Compiled,
    Inputs,
    KernelCount,
    KernelListing,
    NotMeasured,
    Target,
    Workload,
)
from crosspath.paths.xla.arrays import find_device, to_jax
from crosspath.paths.xla.path import Bound, Executable, Xla
from crosspath.paths.xla.table import Array, rule
from crosspath.records.case import SEQUENCE_AXIS

_AXIS = "ranks"
_MIXED_LAUNCHES = "the profiler mixes the launches of all the mesh's GPUs"


@rule(f"{NAMESPACE}::all_reduce")
def all_reduce(x: Array, reduction: str, group: str) -> Array:
    return jax.lax.psum(x, group)


@rule(f"{NAMESPACE}::all_gather_into_tensor")
def all_gather(x: Array, ranks: int, group: str) -> Array:
    return jax.lax.all_gather(x, group, tiled=True)


@rule(f"{NAMESPACE}::reduce_scatter_tensor")
def reduce_scatter(x: Array, reduction: str, ranks: int, group: str) -> Array:
    return jax.lax.psum_scatter(x, group, tiled=True)


@rule(f"{NAMESPACE}::wait_tensor")
def wait(x: Array) -> Array:
    return x


class XlaMesh(Xla):
    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(workload, target)
        assert workload.sharding
        self._sharding = workload.sharding
        kind, first = target.device.type, target.device.index or 0
        ranks = range(first, first + self._sharding.ranks)
        self._mesh = Mesh(numpy.array([find_device(torch.device(kind, i)) for i in ranks]), _AXIS)
        # The ranks' graphs are alike, so the first one's is exported for all.
        self._wholes = split_module(workload.module, self._sharding, 0, _AXIS)
        self._first_axis = SEQUENCE_AXIS if self._sharding.sequence else None

    def count_kernels(self, bound: Bound) -> KernelCount:
        if self._target.on_gpu:
            raise NotMeasured(_MIXED_LAUNCHES)
        return super().count_kernels(bound)

    def kernels(self, bound: Bound, stages: bool) -> KernelListing:
        if not self._target.on_gpu:
            return super().kernels(bound, stages)
        findings = HloKernels(bound.program.executable.as_text(), bound.program.graph).untimed()
        findings.notes.append(f"kernels were not timed, because {_MIXED_LAUNCHES}")
        return findings.listing()

    def _arrays(self, inputs: Inputs) -> list[jax.Array]:
        return [
            self._spread(tensor, None if position else self._first_axis)
            for position, tensor in enumerate(inputs.tensors())
        ]

    def _placed_weight(self, tensor: torch.Tensor) -> jax.Array:
        return self._spread(*self._wholes.pop(id(tensor), (tensor, None)))

    def _compile(self, inputs: Inputs, arrays: list[jax.Array]) -> Executable:
        return super()._compile(split_inputs(inputs, self._sharding, 0), arrays)

    def _over_devices(
        self, model: Callable[..., Any], given: tuple[Any, ...]
    ) -> Callable[..., Any]:
        def first_apart(*arguments: Any) -> Any:
            outputs, key = model(*arguments)
            return outputs[:1], outputs[1:], key

        weights, inputs, *rest = given
        whole = _along(None)
        placed = jax.tree.map(lambda array: array.sharding.spec, (weights, inputs))
        mapped = jax.shard_map(
            first_apart,
            mesh=self._mesh,
            in_specs=(*placed, *[whole] * len(rest)),
            out_specs=(_along(self._first_axis), whole, whole),
            # Whether the plan is right is for the judge to say, as on the other paths.
            check_vma=False,
        )

        def on_mesh(weights: Any, inputs: Any, state: Any, cotangents: Any, key: Any) -> Any:
            first, others, key = mapped(weights, inputs, state, cotangents, key)
            return first + others, key

        return on_mesh

    def _spread(self, tensor: torch.Tensor, axis: int | None) -> jax.Array:
        """Cut along `axis`, or with None, whole on every device."""
        on_host = to_jax(tensor, jax.devices("cpu")[0])
        return jax.device_put(on_host, NamedSharding(self._mesh, _along(axis)))


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)


def make_host_devices(count: int) -> None:
    """Has to come before JAX's first use of the CPU."""
    jax.config.update("jax_num_cpu_devices", count)


def prepare(workload: Workload, target: Target) -> Compiled:
    return XlaMesh(workload, target)
