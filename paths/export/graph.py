"""What the paths that compile an exported graph share. Plug-ins build on these too."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from crosspath.base.errors import Unsupported
from crosspath.models.workload.training import with_gradients
from crosspath.models.workload.tree import leaves, map_tensors
from crosspath.models.workload.workload import Inputs, Outcome, Workload, to_outcome
from crosspath.paths.contract import (
    CallFacts,
    Compiled,
    CompilerStage,
    Facts,
    Repro,
    StandIn,
    Target,
)
from crosspath.paths.export import dynamic_shapes, flatten
from crosspath.paths.io_spec import Package
from crosspath.paths.standalone.cores import with_the_cores


class ExportedGraph:
    """`program` takes the input tensors and then the state, and gives what `signature` says."""

    def __init__(
        self, workload: Workload, target: Target, dynamic: bool = False, **how: bool
    ) -> None:
        """If `dynamic` or the target says so, dimensions that differ among calls are dynamic."""
        self._workload = workload
        is_dynamic = dynamic or target.dynamic_dims
        axes = self.axes = dynamic_shapes.require_dynamic_axes(workload) if is_dynamic else None
        self.example = dynamic_shapes.best_example(workload, axes) if axes else workload.inputs
        self.program, self.signature = flatten.export(workload, self.example, target, axes, **how)
        self.shapes = dynamic_shapes.AcceptedShapes(
            workload, target, self.example, self.program, self.signature, axes
        )

    def state(self) -> list[Tensor]:
        """As it is before the first call."""
        return self._workload.state()

    def notes(self) -> list[str]:
        notes = self.signature.notes
        if baked := self.stale_arguments(Inputs(())):
            notes.append(f"the graph has no input for {baked}: export baked that in")
        return notes

    def stale_arguments(self, inputs: Inputs) -> str | None:
        """The values that export baked in, and that these inputs do not have."""
        baked, given = (flatten.baked_inputs(self._workload, i) for i in (self.example, inputs))
        stale = [f"{name}={value!r}" for name, value in baked.items() if given.get(name) != value]
        return ", ".join(stale) or None

    def package(
        self, kind: str, loader: Path, settings: dict[str, Any], without: tuple[str, ...] = ()
    ) -> Package:
        """With the limits that the loader has to hold its inputs to."""
        checks = self.signature.value_checks
        return Package(kind, loader, settings, self.shapes.guards, checks, without)


class GraphCompiled(Compiled):
    """A path that only has to `run` a graph. This checks the inputs and carries the state."""

    def __init__(self, workload: Workload, target: Target, dynamic: bool = False) -> None:
        self.workload, self.target = workload, target
        self.graph = ExportedGraph(workload, target, dynamic)
        self._latest = self.graph.example
        self.reset()

    @abstractmethod
    def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        """As `graph.program` would. A later call must not write over what this returns."""

    def bind(self, inputs: Inputs) -> list[Tensor]:
        self.graph.shapes.check(inputs)
        self._latest = inputs
        return [tensor.detach() for tensor in inputs.tensors()]

    def call(self, bound: list[Tensor]) -> Sequence[Tensor]:
        outputs = self.run(bound + self._state)
        self.graph.signature.carry(outputs, bound, self._state)
        return outputs

    def read(self, raw: Sequence[Tensor]) -> Outcome:
        return self.graph.signature.outcome(raw)

    def reset(self) -> None:
        self._state = [tensor.detach() for tensor in self.graph.state()]

    def facts(self) -> Facts:
        return Facts(notes=self.graph.notes())

    def latest_call(self) -> CallFacts:
        return CallFacts(baked=self.graph.stale_arguments(self._latest))

    def as_module(self) -> nn.Module:
        graph = self.graph
        return stand_in(self, self.workload, self.target, lambda raw: (graph.signature, raw), graph)


def stand_in(
    compiled: Compiled,
    workload: Workload,
    target: Target,
    results: Callable[[Any], tuple[flatten.Signature, Sequence[Tensor]]],
    graph: ExportedGraph | None = None,
) -> nn.Module:
    """`results` reads what `compiled.call` returns. `graph` is given if there is only one.

    State is carried in `compiled`, and the module's own buffers stay as they were.
    """
    if workload.train or workload.effects.objects or workload.effects.python_state:
        raise Unsupported(
            "a graph cannot stand in for a module that trains, or that changes Python objects"
        )

    def forward(*args: Any, **kwargs: Any) -> Any:
        inputs = _like_the_example(workload, Inputs(args, kwargs))
        if graph and (stale := graph.stale_arguments(inputs)):
            raise Unsupported(f"export baked in {stale}")
        signature, outputs = results(compiled.call(compiled.bind(inputs)))
        named = signature.named(outputs)
        names, given = workload.input_names(inputs), inputs.tensors()
        for position in workload.effects.inputs:
            given[position].copy_(named[f"input {names[position]}"])
        return _as_returned(signature, named, target)

    return StandIn(workload.module, forward if target.on_gpu else with_the_cores(forward))


def _like_the_example(workload: Workload, inputs: Inputs) -> Inputs:
    """A graph takes its tensors in one order, however the caller passes them."""
    example, given = workload.inputs, workload.arguments(inputs)
    names = list(workload.arguments(example))
    if given.keys() != set(names):
        raise Unsupported(f"the graph takes exactly these arguments: {', '.join(names)}")
    first = tuple(given[name] for name in names[: len(example.args)])
    return Inputs(first, {name: given[name] for name in example.kwargs})


def _as_returned(signature: flatten.Signature, named: dict[str, Tensor], target: Target) -> Any:
    traced = {
        name: leaf for name, leaf in leaves(signature.traced_output, "output") if name in named
    }
    if not all(isinstance(leaf, Tensor) for leaf in traced.values()):
        raise Unsupported("the model returns a Python number that the graph computes")
    # Copies, since a runtime may use its buffers again.
    values = (named[name].to(target.device, copy=True) for name in traced)
    return map_tensors(signature.traced_output, lambda _: next(values))


def graph_stage(
    name: str, run: Callable[[ExportedProgram, list[Tensor]], Sequence[Tensor]]
) -> CompilerStage:
    """A stage that is checked by running the exported graph by other means. It has no backward."""

    class Stage(GraphCompiled):
        def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
            return run(self.graph.program, tensors)

    def prepare(workload: Workload, target: Target) -> Compiled:
        return Stage(workload, replace(target, dynamic_dims=False))

    return CompilerStage(name, prepare)


def export_stage(run_graph: Callable[..., Sequence[Tensor]]) -> CompilerStage:
    """The graph as it was exported, with eager's own backward pass through it."""

    class Stage(GraphCompiled):
        def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
            graph, signature = self.graph.program.module(), self.graph.signature
            self._gradients: dict[str, Tensor] = {}
            if not self.workload.train:
                return run_graph(graph, *tensors)
            outputs: list[Tensor] = []
            for position, given in enumerate(self._latest.tensors()):
                tensors[position] = given if given.requires_grad else tensors[position]

            def forward() -> list[Tensor]:
                outputs.extend(run_graph(graph, *tensors))
                return [signature.named(outputs)[name] for name in signature.seeded]

            sources = self.workload.trainable(self._latest)
            self._gradients = with_gradients(forward, sources).gradients
            return [output.detach() for output in outputs]

        def read(self, raw: Sequence[Tensor]) -> Outcome:
            return super().read(raw) | to_outcome(list(self._gradients.items()))

    lines = [
        'if not hasattr(compiled, "graph"):',
        "    compiled.graph = torch.export.export(model, inputs).module()",
        "return compiled.graph(*inputs)",
    ]
    return CompilerStage(
        "torch.export",
        lambda workload, target: Stage(workload, replace(target, dynamic_dims=False)),
        lambda target: Repro(lines),
    )
