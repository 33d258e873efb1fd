"""`reduce` and `--locate`: finds the ops that hold a fault, and the stage that is to blame."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from crosspath.base.errors import reason_for
from crosspath.commands.reduce.records import (
    CheckTracing,
    DescribeFault,
    Fault,
    OpenReduction,
    Reduced,
    ReducedProgram,
    RunScript,
    TryNext,
)
from crosspath.commands.reduce.worker.program import OpProgram, RecordedOp, search
from crosspath.commands.reduce.worker.recorder import record
from crosspath.commands.reduce.worker.script import DIFFERENT, write_script
from crosspath.commands.reduce.worker.stages import (
    IN_TRACING,
    fails_alike,
    first_stage,
    location,
    other_lines,
    repro_of,
    stages_of,
    where_it_raises,
)
from crosspath.commands.reduce.worker.tracing_fault import LineValues
from crosspath.models.workload import snapshot
from crosspath.models.workload.training import GRADIENT
from crosspath.models.workload.workload import Workload
from crosspath.paths.contract import CannotTell, Compiled, Target
from crosspath.records.checks import OutputCheck
from crosspath.records.measurements import Blame
from crosspath.records.row import PassResult
from crosspath.verify.check_call import CompiledWorkload, check_call
from crosspath.verify.devices import still_works
from crosspath.verify.judge import FLOORS, Expected, overflows
from crosspath.verify.oracle import Oracle
from crosspath.worker.context import WorkerContext
from crosspath.worker.runner import LoadedModel
from crosspath.worker.trials import load_trial

Prepare = Callable[[Workload, Target], Compiled]
_VANISHED = (
    "taking the model apart made the fault vanish: its ops are right when they are called one "
    "after another"
)


class Reduction:
    """What a worker holds between requests about one fault."""

    def __init__(self, context: WorkerContext, fault: Fault) -> None:
        self._context, self.fault = context, fault
        self.line_values = LineValues(FLOORS[fault.artifacts.model.dtype])
        self.loaded, self.expected = self.load()
        loaded, workload = self.loaded, self.loaded.workload
        torch.manual_seed(0)  # as before each later run, so that random ops draw alike
        whole = record(
            workload, workload.inputs.fresh(), loaded.target, self.line_values.saw_in_eager
        )
        self.ops_in_all = len(whole.ops)
        self._search, self._answered = search(whole, fault.in_full), 0
        self.candidate: OpProgram | None = next(self._search, None)
        self.smallest: OpProgram | None = None
        # What was wrong with it, if this worker saw that.
        self.checks: list[OutputCheck] = []
        self.shares_memory = False
        # Of the latest call that `faults` made.
        self.error: Exception | None = None
        self.shared: dict[str, str] = {}

    def load(self) -> tuple[LoadedModel, Expected]:
        """The model with the faulty inputs, and what they should give."""
        loaded = LoadedModel(self._context, self.fault.artifacts)
        if not self.fault.trial:
            return loaded, loaded.reference().expected(1)
        loaded.workload.inputs, expected = load_trial(self.fault.trial)
        return loaded, expected

    def catch_up(self, answers: Sequence[bool]) -> None:
        for has_fault in answers[self._answered :]:
            self.smallest = self.candidate if has_fault else self.smallest
            try:
                self.candidate = self._search.send(has_fault)
            except StopIteration:
                self.candidate = None
        self._answered = len(answers)

    def in_eager(self, program: OpProgram) -> tuple[Workload, Expected]:
        workload, target = program.workload(self.loaded.workload.train), self.loaded.target
        with tempfile.TemporaryDirectory() as folder:
            snapshot.save_snapshot(workload, file := Path(folder, "data.pt"))
            reference = Oracle(workload, file, target).reference()
            snapshot.load_snapshot(workload, file, str(target.device))
        return workload, reference.expected(1)

    def faults(self, prepare: Prepare, workload: Workload, expected: Expected) -> list[OutputCheck]:
        """Only those of the kind that is being looked for."""
        self.error, self.shared, loaded = None, {}, self.loaded
        try:
            compiled = prepare(workload, loaded.target)
        except Exception as error:
            if not still_works(loaded.target.device):
                raise
            return self._failures(error)
        exported = loaded.case.path.uses_torch_export
        candidate = CompiledWorkload(workload, loaded.target, compiled, loaded.tolerance, exported)
        with contextlib.closing(compiled):
            torch.manual_seed(0)
            call = check_call(candidate, workload.inputs, expected)
        if call.exception:
            return self._failures(call.exception)
        self.shared = call.shared_memory
        # A stage that has no backward pass is judged on the rest.
        wrong = [
            c
            for c in call.checks
            if c.status == "wrong" and (c.name in call.outcome or GRADIENT not in c.name)
        ]
        return wrong if self.fault.status == "wrong" else []

    def _failures(self, error: Exception) -> list[OutputCheck]:
        if isinstance(error, CannotTell):
            raise error
        self.error = error
        is_fault = fails_alike(self.fault, error)
        return [OutputCheck("", 1, "failed", reason_for(error))] if is_fault else []


def open_reduction(context: WorkerContext, request: OpenReduction) -> None:
    context.hold(request.fault)


def _reduction(context: WorkerContext) -> Reduction:
    return context.find(Reduction) or context.hold(Reduction(context, context.get(Fault)))


def check_tracing(context: WorkerContext, request: CheckTracing) -> Reduced | None:
    reduction = _reduction(context)
    loaded = reduction.loaded
    stage = first_stage(loaded.case.path, reduction.line_values.run_graph)
    if stage is None or reduction.expected.raises:
        return None
    if loaded.workload.effects.state or loaded.workload.effects.python_state:
        loaded = reduction.loaded = reduction.load()[0]
    if not reduction.faults(stage.prepare, loaded.workload, reduction.expected):
        return None
    blame = Blame(culprit=stage.name)
    found = PassResult(blame, ReducedProgram(ops_in_model=reduction.ops_in_all))
    found.missing["ops"] = IN_TRACING
    if reduction.error:
        blame.location = where_it_raises(reduction.error, stage.name)
    elif origin := reduction.line_values.first():
        detail = f"this line gives another value under {stage.name} than in eager"
        blame.location = location(origin.module or "", origin.site, detail)
    else:
        found.missing["location"] = "no line's value in the graph could be told from eager's"
    return found


def try_next(context: WorkerContext, request: TryNext) -> bool | None:
    reduction = _reduction(context)
    loaded = reduction.loaded
    reduction.catch_up(request.answers)
    if (program := reduction.candidate) is None:
        return None
    try:
        workload, expected = reduction.in_eager(program)
    except Exception:  # cutting it down made it invalid
        if not still_works(loaded.target.device):
            raise
        return False
    is_alike = bool(expected.raises) == bool(reduction.expected.raises) and not overflows(expected)
    checks = reduction.faults(loaded.path.prepare, workload, expected) if is_alike else []
    if checks:
        reduction.checks, reduction.shares_memory = checks, checks[0].name in reduction.shared
    return bool(checks)


def describe(context: WorkerContext, request: DescribeFault) -> Reduced:
    reduction = _reduction(context)
    loaded, fault = reduction.loaded, reduction.fault
    reduction.catch_up(request.answers)
    blame, reduced = Blame(), ReducedProgram(ops_in_model=reduction.ops_in_all)
    found = PassResult(blame, reduced)
    if (program := reduction.smallest) is None:
        why = (
            _VANISHED if reduction.candidate is None else "no part with the fault was found in time"
        )
        return PassResult(
            blame, reduced, missing=dict.fromkeys(("culprit", "ops", "location", "script"), why)
        )
    workload, expected = reduction.in_eager(program)
    check = next(iter(reduction.checks), OutputCheck("", 1, fault.status, fault.reason))
    op = _blamed(program, check.name)
    reduced.ops = [each.name for each in program.ops]
    blame.location = location(op.module, op.site, f"{op.name}: {check.reason}")
    blame.other_lines = other_lines((each.site for each in program.ops), op.site)
    if request.check_stages:
        _find_culprit(reduction, workload, expected, found)
    if fault.in_full:
        floats = (
            v for v in expected.eager.values() if isinstance(v, Tensor) and v.is_floating_point()
        )
        sizes = (float(v.double().nan_to_num(0, 0, 0).abs().max()) for v in floats if v.numel())
        atol = max(sizes, default=0) * (check.max_allowed or 4 * FLOORS[loaded.target.dtype])
        verb = "is wrong" if fault.status == "wrong" else "fails"
        title = f"{blame.culprit or loaded.case.path.name} {verb} on {', '.join(reduced.ops[:5])}."
        if repro := repro_of(loaded, workload, fault):
            exported, shares = loaded.case.path.uses_torch_export, reduction.shares_memory
            reduced.script = write_script(
                program, workload, repro, exported, loaded.target, title, atol, shares
            )
        if reduced.script is None:
            found.missing["script"] = "only crosspath can call this path in this way"
    return found


def _find_culprit(
    reduction: Reduction, workload: Workload, expected: Expected, found: Reduced
) -> None:
    path = reduction.loaded.case.path
    stages = stages_of(reduction.loaded, reduction.fault)
    checked, last = stages.checked, stages.last
    try:
        if (
            workload.train
            and path.uses_torch_export
            and all(GRADIENT in c.name for c in reduction.checks)
        ):
            raise CannotTell("the stages have no backward pass of their own")
        faulty = (
            stage.name for stage in checked if reduction.faults(stage.prepare, workload, expected)
        )
        found.records[0].culprit = next(faulty, last)
    except CannotTell as error:
        found.missing["culprit"] = f"it is {checked[-1].name} or {last}, but {error}"


def _blamed(program: OpProgram, wrong: str) -> RecordedOp:
    """The last op to make or write what is wrong, which is named as an outcome names it."""
    names = {f"output[{index}]": name for index, name in enumerate(program.returned)}
    name = names.get(wrong) or wrong.rpartition(" ")[2]
    ops = program.ops
    return next((op for op in reversed(ops) if name in (*op.results, op.writes)), ops[-1])


def run_script(context: WorkerContext, request: RunScript) -> bool:
    """In a process that has not seen the model's code."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "repro.py").write_text(request.script)
        done = subprocess.run(
            [sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True
        )
    return DIFFERENT in done.stdout or done.returncode < 0
