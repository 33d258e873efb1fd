"""Which candidate is tried next, and which wins. Both read rows alone."""

import random
import threading
import time

import pytest

from crosspath.base import stats
from crosspath.base.stats import Interval
from crosspath.commands.tune.budget import Budget, stopped_when
from crosspath.commands.tune.planner import Candidate, Planner, has_many_shapes
from crosspath.commands.tune.ranking import Ranking
from crosspath.commands.tune.records import TuneResult
from crosspath.engine.knobs import SearchContext
from crosspath.engine.path_registry import known_paths
from crosspath.records.artifacts import ModelTraits, Traffic
from crosspath.records.breaks import GraphBreak
from crosspath.records.case import Case, ModelSpec
from crosspath.records.checks import Trial
from planted_rows import row_of

INDUCTOR = known_paths()["inductor"]


def row(path, ms, complexity=2, **fields):
    noise = random.Random(f"{path}{ms}")
    samples = [[ms * noise.uniform(0.99, 1.01)] for _ in range(12)]
    key = {"model": "m", "path": path, "device": "cpu", "dtype": "float32", "status": "ok"}
    timed = {"samples_ms": samples, "latency_ms": stats.latency(samples), "cost_s": 10}
    return row_of(
        TuneResult, **key | timed | fields, complexity=complexity, is_default=path == "default"
    )


def exactly(ms):
    return Interval(ms, ms, ms)


@pytest.mark.parametrize(
    "rival, winner",
    [
        (row("faster", 0.9), "faster"),
        (row("within the margin", 0.97), "default"),
        (row("simpler, and a tie", 1.02, complexity=0), "simpler, and a tie"),
        (row("wrong", 0.1, status="wrong"), "default"),
        (row("fails a trial", 0.1, trials=[Trial("ties", status="wrong")]), "default"),
        (row("hollow", 0.1, took_effect=False), "default"),
        (row("lucky the second time", 0.9, search_ms=exactly(0.99)), "default"),
        (row("lucky the first time", 0.99, search_ms=exactly(0.8)), "default"),
    ],
)
def test_a_rival_has_to_be_right_and_clearly_faster_twice(rival, winner):
    assert Ranking().pick([rival, row("default", 1.0, 1, search_ms=exactly(1.0))]).path == winner


def test_each_rival_is_told_why_it_lost():
    rows = [row("default", 1.0, 1), row("same", 0.99), row("simple", 0.51), row("fast", 0.5, 3)]
    chosen = Ranking().pick([*rows, row("wrong", 0.1, status="wrong")])
    outcomes = {"default": "slower", "same": "no_gain", "fast": "tied"}
    assert (chosen.path, Ranking().rivals(chosen, rows)) == ("simple", outcomes)


def test_the_goal_picks_the_figure():
    rows = [
        row("default", 1.0, 1, back_to_back_ms=exactly(0.9)),
        row("xla", 1.3, back_to_back_ms=exactly(0.5)),
    ]
    assert [Ranking(goal).pick(rows).path for goal in ("latency", "throughput")] == [
        "default",
        "xla",
    ]


def proposed(default, device="cuda", allows_error=False, train=False):
    case = Case(ModelSpec("m", "file", "m.py", train=train), INDUCTOR, device)
    at = SearchContext(
        case,
        "float32",
        ModelTraits(has_linear_layers=True),
        train,
        allows_error,
        False,
        lambda: default,
    )
    proposals = Planner([INDUCTOR], at, Ranking()).proposals({Candidate(INDUCTOR): default})
    return [name for proposal in proposals for name in proposal.candidate.names]


@pytest.mark.parametrize(
    "limit, first, never",
    [
        ("launches", "captured", "autotune"),
        ("compute", "freezing", "cudagraphs"),
        ("memory", "freezing", "captured"),
    ],
)
def test_the_profile_says_what_is_worth_a_try(limit, first, never):
    shares = {"compute": 0.02, "memory": 0.02, "launches": 0.02, limit: 0.96}
    names = proposed(row("default", 1.0, time_by_limit=shares))
    assert names[0] == first and never not in names


def test_with_no_profile_a_path_that_beats_the_default_is_still_tried_as_a_cuda_graph():
    default, onnx = row("default", 3.5), known_paths()["onnx"]
    case = Case(ModelSpec("m", "file", "m.py"), INDUCTOR, "cuda")
    at = SearchContext(case, "float32", ModelTraits(), False, False, True, lambda: default)
    rows = {Candidate(INDUCTOR): default, Candidate(onnx): row("onnx", 2.0)}
    assert Planner([onnx], at, Ranking()).proposals(rows)[0].candidate.label == "onnx+cuda-graph"


def test_a_change_that_is_unsupported_alone_is_not_tried_again_in_a_cuda_graph():
    default, onnx = row("default", 3.5), known_paths()["onnx"]
    case = Case(ModelSpec("m", "file", "m.py"), INDUCTOR, "cuda")
    traits = ModelTraits(has_linear_layers=True)
    at = SearchContext(case, "float32", traits, False, False, False, lambda: default)
    planner = Planner([onnx], at, Ranking())
    rows = {
        Candidate(onnx): row("onnx", 2.0),
        planner.candidate(onnx, ["cuda-graph"]): row("graphed", 1.0),
        planner.candidate(onnx, ["fusions"]): row("fused", 1.0, status="unsupported"),
    }
    assert not any("fusions" in each.candidate.names for each in planner.proposals(rows))


@pytest.mark.parametrize(
    "in_program, shapes, calls, is_tried",
    [
        (True, 29, 203, False),
        (True, 29, 2900, True),
        (True, 2, 2, False),
        (True, 2, 6, True),
        (False, 29, 29, True),
    ],
)
def test_a_graph_for_each_shape_needs_a_programs_shapes_to_repeat(
    in_program, shapes, calls, is_tried
):
    traits = ModelTraits(traffic=Traffic({0: 0.5, 1: 0.5}, calls, shapes))
    many_shapes = has_many_shapes(traits.traffic, in_program)
    case = Case(ModelSpec("m", "file", "m.py"), INDUCTOR, "cuda", many_shapes=many_shapes)
    at = SearchContext(case, "float32", traits, False, False, False, lambda: row("default", 1.0))
    planner = Planner([INDUCTOR], at, Ranking())
    assert bool(planner.candidate(INDUCTOR, ["captured"])) == is_tried


def test_precision_changes_only_when_an_error_is_allowed():
    lossy = {"tf32", "float16", "bfloat16", "autocast-bfloat16", "int8"}
    assert not lossy & set(proposed(row("default", 1.0)))
    assert lossy <= set(proposed(row("default", 1.0), allows_error=True))
    training = set(proposed(row("default", 1.0), allows_error=True, train=True))
    assert "autocast-bfloat16" in training and not {"bfloat16", "int8", "freezing"} & training


def test_a_break_brings_its_setting_and_a_failure_brings_the_submodules():
    found = GraphBreak("tensor-to-python", "m.py", 1, "f", "", "", 1, "resumed", "", "", "f")
    assert "fewer-breaks" in proposed(row("default", 1.0, breaks=[found]), "cpu")
    assert proposed(row("default", 1.0, status="failed"), "cpu") == ["submodules"]


def test_the_search_leaves_time_to_confirm_and_to_export():
    rows = [row("default", 1.0, cost_s=45), row("eager", 2.0, cost_s=5, compiler="eager")]
    plain, exporting = (Budget(time.monotonic(), 300, 2, exports) for exports in (False, True))
    assert 200 < exporting.for_search(rows, 3, 1) < plain.for_search(rows, 3, 1) - 5 < 270
    assert plain.for_search(rows, 3, 40) < 0


def test_work_is_stopped_once_it_is_due():
    ended = threading.Event()
    with stopped_when(lambda: True, ended.set) as stopped:
        assert ended.wait(10)
    with stopped_when(lambda: False, ended.clear) as left_alone:
        pass
    assert stopped.is_set() and ended.is_set() and not left_alone.is_set()
