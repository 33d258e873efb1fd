"""What can be told of a fault without taking the model apart: its stage, its cause and a cure."""

from dataclasses import replace

from crosspath.base.errors import Unsupported
from crosspath.base.frames import short_path
from crosspath.base.notices import notice
from crosspath.capture.internals.backward_code import BackwardCode, Kind, leaving_out
from crosspath.capture.internals.compile_options import CompileOptions, known_to_matter
from crosspath.commands.reduce.records import (
    CheckWhole,
    Fault,
    Reduced,
    ReducedProgram,
    TrySettings,
    WholeAnswer,
    Witness,
    WriteWholeScript,
)
from crosspath.commands.reduce.worker import stages
from crosspath.commands.reduce.worker.replay import Replay
from crosspath.commands.reduce.worker.whole_script import whole_script
from crosspath.models.workload.function import takes_a_training_step
from crosspath.models.workload.training import GRADIENT
from crosspath.paths.contract import CannotTell
from crosspath.records.measurements import Blame
from crosspath.records.path_info import EAGER
from crosspath.records.row import PassResult
from crosspath.verify.stepping import EagerStops
from crosspath.worker.context import WorkerContext

_MOST_TRIED_ALONE = 6
_CAUSES: dict[Kind, str] = {
    "hook": "this hook is dropped: without it, eager gives the same",
    "backward": "this function's own backward is dropped: without it, eager gives the same",
    "checkpoint": "eager runs this code again in its backward pass: without the checkpoint, "
    "eager gives the same as this path",
}


def check_stages(context: WorkerContext, request: CheckWhole) -> WholeAnswer:
    fault, blame = context.get(Fault), Blame()
    answer = WholeAnswer(PassResult(blame, ReducedProgram()))
    missing = answer.found.missing
    try:
        replay, witness = _show_again(context, fault)
    except CannotTell as error:
        why = f"the whole model did not show the fault a second time: {error}"
        missing |= dict.fromkeys(("culprit", "location", "script"), why)
        return answer
    cause = _find_cause(replay, blame)
    if (replay.stepper or fault.by_own_backward) and replay.wrong and not cause:
        witness = _find_value(replay, witness, blame)
    own, raised = stages.stages_of(replay.model, fault), replay.call.exception
    is_step_function = takes_a_training_step(replay.model.workload.module)
    has_tracing = stages.first_stage(context.case.path) is not None
    del replay  # each stage loads a model of its own
    blame.culprit = own.last
    for place, stage in enumerate(own.checked):
        try:
            if Replay(context, witness.same_draws).run(stage).shows_fault(witness):
                blame.culprit, witness = stage.name, replace(witness, stage=place)
                break
        except CannotTell as why:
            blame.culprit, missing["culprit"] = None, f"it is {stage.name} or later, but {why}"
            break
        answer.in_tracing = False
    if raised and fault.status == "failed":
        place_of_it = stages.where_it_raises(raised, blame.culprit or context.case.path.name)
        blame.location = place_of_it if place_of_it.file else None
    if cause == "checkpoint":
        blame.culprit = EAGER
    answer.witness = witness
    if cause:
        why_whole = "the fault is in the code of the backward pass, and not in the ops of a call"
    elif fault.by_steps or fault.by_own_backward:
        why_whole = "a fault that needs a later step or fixed random numbers is not shrunk"
    elif has_tracing and witness.stage == 0:
        why_whole = stages.IN_TRACING
    else:
        return answer
    answer.in_tracing = why_whole is stages.IN_TRACING and not (is_step_function and blame.location)
    answer.in_ops, missing["ops"] = False, why_whole
    missing["location"] = "no line was found at which the fault enters"
    return answer


def try_settings(context: WorkerContext, request: TrySettings) -> Reduced:
    artifacts, case, witness = context.get(Fault).artifacts, context.case, request.witness
    found, tried = PassResult(blame := Blame(), ReducedProgram()), []
    settings = known_to_matter(
        CompileOptions(case.compile_options, case.path.options),
        artifacts.trains,
        bool(artifacts.autocast),
        artifacts.model.dtype in ("float16", "bfloat16"),
        case.on_gpu,
    )
    for key, value in settings.items():
        replay = Replay(context, witness.same_draws, **{key: value}).run()
        if isinstance(replay.call.exception, Unsupported):  # this backend does not read it
            continue
        tried.append(f"{key}={str(value).lower()}")
        try:
            is_cured = not (replay.shows_fault(witness) or replay.wrong)
        except CannotTell:
            is_cured = False
        if is_cured:
            first, call = CompileOptions({key: value}).as_source(None)
            blame.cure, blame.cure_code = tried[-1], "; ".join(first) or call
            return found
    if tried:
        found.missing["cure"] = f"it was tried, and not cured, with {', '.join(tried)}"
    return found


def write_script(context: WorkerContext, request: WriteWholeScript) -> Reduced:
    witness, found = request.witness, PassResult(Blame(), reduced := ReducedProgram())
    replay = Replay(context, witness.same_draws)
    model, fault = replay.model, replay.fault
    effects, checked = model.workload.effects, stages.stages_of(model, fault).checked
    if witness.stage is not None and (calling := checked[witness.stage].repro):
        repro = calling(model.target)
    elif model.case.path.uses_torch_export and (effects.state or effects.changes_inputs):
        repro = None  # a script would not carry them
    else:
        repro = stages.repro_of(model, model.workload, fault)
    try:
        if repro is None:
            raise CannotTell("only crosspath can call this path in this way")
        reduced.script = whole_script(replay, witness, repro, request.culprit)
        found.notices.append(notice("script-imports", file=short_path(model.case.spec.source)))
    except CannotTell as error:
        found.missing["script"] = str(error)
    return found


def _show_again(context: WorkerContext, fault: Fault) -> tuple[Replay, Witness]:
    """Without this, a stage or a setting could pass for right because the calls hide the fault."""
    can_share = fault.artifacts.draws_random and context.case.path.takes_draws
    for same_draws in (True, False) if can_share and not fault.by_own_backward else (False,):
        replay = Replay(context, same_draws)
        # Calling the path after a crash or a hang would only end this worker too.
        if fault.status in ("crashed", "timeout") or replay.run().shows_fault():
            return replay, Witness(same_draws, replay.step, replay.call.checks)
    raise CannotTell("it was right")


def _find_cause(replay: Replay, blame: Blame) -> Kind | None:
    """Looks for backward code without which eager gives what the path gave."""
    stepper, module = replay.stepper, replay.model.workload.module
    if not (stepper and replay.wrong):
        return None

    def explains(codes: list[BackwardCode]) -> bool:
        try:
            with leaving_out(module, codes.__contains__) as met:
                checks = stepper.judge_anew(replay.call, replay.inputs, replay.step)
        except EagerStops:
            return False
        seen.update(met)
        right = {check.name for check in checks if check.status == "ok"}
        is_cleared = all(check.name in right for check in replay.wrong)
        return is_cleared and not any(check.status == "wrong" for check in checks)

    seen: dict[BackwardCode, str] = {}
    if explains([]):  # eager does not repeat itself, so a match would prove nothing
        return None
    kinds = ([code for code in seen if code.kind == kind] for kind in _CAUSES)
    tries = [*([code] for code in list(seen)[:_MOST_TRIED_ALONE]), *(k for k in kinds if k[1:])]
    if (codes := next(filter(explains, tries), None)) is None:
        return None
    first = codes[0]
    blame.location = stages.location(seen[first], first.site, _CAUSES[first.kind])
    blame.other_lines = stages.other_lines((code.site for code in codes), first.site)
    return first.kind


def _find_value(replay: Replay, witness: Witness, blame: Blame) -> Witness:
    """The line that last makes an output says nothing of where its error comes from."""
    name, line = replay.wrong[0].name, None
    if replay.stepper:
        name, line = replay.stepper.first_wrong(replay.call, replay.inputs, replay.step)
    checks = sorted(witness.checks, key=lambda check: (check.name, check.status) != (name, "wrong"))
    if not name.startswith("output"):
        here = "eager first uses its tensor here" if GRADIENT in name else "eager writes it here"
        when = f" at step {replay.step}" if replay.step > 1 else ""
        detail = f"{name}{when}: {checks[0].reason}" + (f"; {here}" if line else "")
        owner = name.partition("self.")[2].rpartition(".")[0]
        blame.location = stages.location(owner, stages.site_in(line), detail)
    return replace(witness, checks=checks)
