"""What any command can ask of a worker. A command keeps its own requests in its records.py."""

from pathlib import Path
from typing import Any, ClassVar

from crosspath.base.notices import Notice
from crosspath.records.artifacts import Artifacts, ModelInfo, ModelTraits, TrialInput, TrialInputs
from crosspath.records.checks import OutputCheck, Trial
from crosspath.records.kernels import Roofline
from crosspath.records.measurements import (
    Blame,
    CallChecks,
    Compilation,
    ConsecutiveSteps,
    Correctness,
    HostTime,
    KernelList,
    Profile,
)
from crosspath.records.row import PassResult
from crosspath.runtime.protocol import Open, Request

# In the trials' folder: the name of the one that eager is running.
RUNNING = "running"


class OpenBuilder(Open, frozen=True):
    preload = ("crosspath.worker.builder",)


class ListParams(Request[tuple[list[str], list[str]]], frozen=True):
    """The `--set` keys that the model takes, and all that it is known to have."""

    handler = "worker.builder:list_params"


class Build(Request[ModelInfo], frozen=True):
    handler = "worker.builder:build"
    # Checked first.
    devices: tuple[str, ...] = ()
    # With a file, the data is saved there for other workers. Otherwise it goes to the device.
    snapshot: Path | None = None
    with_data: bool = True
    with_calls: bool = False
    # For `shapes`, the sizes of each call. With none, the model's own calls or the usual sizes.
    sweep: list[dict[str, Any]] | None = None


class MakeReference(Request[Artifacts], frozen=True):
    handler = "worker.builder:make_reference"
    device: str
    reference: Path


class MakeQuantizedReference(Request[Artifacts], frozen=True):
    handler = "worker.builder:make_quantized_reference"
    device: str
    scheme: str
    unquantized: Artifacts


class FindTraits(Request[ModelTraits], frozen=True):
    """For a builder, after `Build`. It settles the calls that the snapshot holds."""

    handler = "worker.calls:find_traits"

    # Whether to make calls of other sizes for token inputs, if the model has no calls.
    infer: bool


class MakeExampleReference(Request[Artifacts], frozen=True):
    """As `MakePlan` would be if the model had no calls."""

    handler = "worker.calls:make_example_reference"

    device: str
    reference: Path


class SendCalls(Request[tuple[PassResult[CallChecks], bool, int]], frozen=True):
    """After `Verify`. It also says whether the path still takes effect, and its compiles."""

    handler = "worker.calls:send_calls"

    reference: Path
    traits: ModelTraits


class OpenCase(Open, frozen=True):
    handler = "worker.measure:open_case"
    preload: ClassVar[tuple[str, ...]] = (
        "crosspath.worker.measure",
        "crosspath.paths.export.flatten",
    )
    # For one process among ranks: its number, and the file through which they meet.
    rank: tuple[int, Path] | None = None


class Compile(Request[float], frozen=True):
    """Seconds from a loaded model to its first result."""

    handler = "worker.measure:compile_only"

    artifacts: Artifacts


class Verify(Request[PassResult[Correctness, Compilation]], frozen=True):
    handler = "worker.measure:verify"
    artifacts: Artifacts


class JudgeAgain(Request[PassResult[Correctness]], frozen=True):
    """The example's two calls, each from the state that the path has reached."""

    handler = "worker.steps:judge_again"
    artifacts: Artifacts


class RunSteps(Request[tuple[PassResult[ConsecutiveSteps], list[OutputCheck]]], frozen=True):
    """With the checks that failed in the first bad step."""

    handler = "worker.steps:run_steps"
    artifacts: Artifacts
    count: int
    # With every call, an optimiser and the drift, and to the end whatever happens.
    in_full: bool


class CheckOwnBackward(Request[list[OutputCheck] | str], frozen=True):
    """Whether the gradients are the slopes of the path's own output, or why that is not known."""

    handler = "worker.steps:own_backward"
    artifacts: Artifacts


class WarmUp(Request[None], frozen=True):
    handler = "worker.measure:warm_up"
    # It ends sooner once the time of a call is steady.
    seconds: float
    # A call of a sweep, or None for the example.
    step: int | None = None


class TimeRound(Request[list[float]], frozen=True):
    """Milliseconds for each call, or nothing if the path compiled meanwhile."""

    handler = "worker.measure:time_round"

    seconds: float
    step: int | None = None


class TimeBackToBack(Request[float | str], frozen=True):
    """Milliseconds a call when only the last is waited for, or else why that is not known."""

    handler = "worker.measure:time_back_to_back"

    calls: int


class SplitHostTime(Request[PassResult[HostTime]], frozen=True):
    handler = "worker.measure:host_time"


class FindErrorEntry(Request[PassResult[Blame]], frozen=True):
    """For a new worker of eager, with the transforms of the row in question."""

    handler = "worker.error_entry:find"
    artifacts: Artifacts


class MeasureMemory(Request[PassResult[Profile]], frozen=True):
    handler = "worker.measure:measure_memory"


class Inspect(Request[PassResult[Profile]], frozen=True):
    handler = "worker.measure:inspect"


class ListKernels(Request[PassResult[KernelList]], frozen=True):
    handler = "worker.measure:list_kernels"
    # Whether to keep each Triton kernel's IR and assembly.
    stages: bool


class MeasureRoofline(Request[Roofline], frozen=True):
    handler = "worker.measure:measure_roofline"
    cache: Path | None
    keep: bool


class OpenRankGroup(Open, frozen=True):
    """It then takes the requests that one case's worker does."""

    handler = "worker.rank_group:open_group"


class PrepareTrials(Request[TrialInputs], frozen=True):
    """It reloads the model's data, so it is the last request to a worker of eager's."""

    handler = "worker.trials:prepare"

    artifacts: Artifacts
    folder: Path
    stress: bool
    leave_none_out: bool
    # By name, how the inputs that ended an earlier worker did so.
    fatal: dict[str, str]


class RunTrial(Request[Trial], frozen=True):
    handler = "worker.trials:run_trial"
    input: TrialInput


class Upcast(Request[tuple[Artifacts, list[TrialInput]]], frozen=True):
    """For a new worker of eager's: the same model and trials at a higher precision."""

    handler = "worker.trials:upcast"

    artifacts: Artifacts
    trials: list[TrialInput]
    dtype: str
    folder: Path


class FindObstacles(Request[list[Notice]], frozen=True):
    """All that stops `torch.export`. For a worker of eager that is used for nothing after."""

    handler = "worker.obstacles:find"
    artifacts: Artifacts
