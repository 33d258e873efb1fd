import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from crosspath import CrosspathError, diff, load, report
from crosspath.base import stats
from crosspath.base.notices import notice
from crosspath.base.stats import Interval
from crosspath.commands.diff.kernels import code_diff, meaning

DATA = Path(__file__).parents[2] / "data"


def file(name):
    return DATA / "runs" / f"{name}.json"


def stored(name):
    return load(file(name))


def found(before, after):
    return {(row.path, c.kind) for row in diff(before, after).results for c in row.changes}


def scaled(run, model=1.0, machine=1.0, paths=("eager", "inductor", "xla")):
    for row in (row for row in run.results if row.path in paths):
        factor = model * machine
        row.samples_ms = [[time * factor for time in calls] for calls in row.samples_ms]
        row.latency_ms = Interval(*(time * factor for time in vars(row.latency_ms).values()))
        row.calibration_ms = {k: [t * machine for t in v] for k, v in row.calibration_ms.items()}
    return run


def test_a_busy_machine_is_no_change():
    quiet, busy = stored("cpu-quiet"), stored("cpu-busy")
    assert busy.results[0].latency_ms.median > 1.4 * quiet.results[0].latency_ms.median
    assert found(quiet, busy) == found(busy, quiet) == set()
    assert "could be hidden" in " ".join(report(diff(quiet, busy)).split())


def test_a_fifth_more_work_is_found_on_every_path():
    assert {("eager", "slower"), ("inductor", "slower")} <= found(
        file("cpu-quiet"), file("cpu-slower")
    )


@pytest.mark.parametrize(
    "model, machine, kinds",
    [
        (1.2, 1, {"slower"}),
        (1.5, 1 / 1.5, {"slower"}),
        # The row took as long as before, and only the fixed work moved a little.
        (1.2, 1 / 1.2, set()),
        (1 / 1.2, 1.2, set()),
        (1, 1.2, set()),
        (1.04, 1, set()),
        (0.8, 1, {"faster"}),
    ],
)
def test_the_machines_drift_is_told_from_the_models(model, machine, kinds):
    before, after = stored("cpu-quiet"), scaled(stored("cpu-quiet"), model, machine)
    assert found(before, after) == {(path, k) for path in ("eager", "inductor") for k in kinds}
    assert diff(before, after).passed == ("slower" not in kinds)


def timed(calls, notices=()):
    """A run with these calls on every path, while the fixed work stands still."""
    run = stored("cpu-quiet")
    for row in run.results:
        row.samples_ms, row.notices = [[call] for call in calls], list(notices)
        row.latency_ms = stats.latency(row.samples_ms)
    return run


def test_a_few_quiet_calls_are_enough_to_see_through_a_neighbours_bursts():
    quiet, bursts = [1.0, 1.01, 1.02], [1.5] * 30
    before = timed(quiet * 10)
    assert found(before, timed(quiet + bursts)) == set()
    assert ("eager", "slower") in found(before, timed([1.2 * t for t in quiet + bursts]))


def test_long_calls_that_scatter_prove_no_change():
    steady, scattered = timed([43, 43.2, 43.5, 44, 45]), timed([52, 57, 59, 63, 66])
    assert found(steady, scattered) == found(scattered, steady) == set()
    assert all(row.unclear for row in diff(steady, scattered).results)
    assert not diff(steady, timed([104, 114, 118, 126, 132])).passed


def test_a_disturbed_run_cannot_be_the_slower_one_unless_its_calls_are_short():
    warning = [notice("disturbed", cores=1.2)]
    assert found(timed([40] * 5), timed([80] * 5, warning)) == set()
    assert found(timed([80] * 5, warning), timed([40] * 5)) == set()
    assert not diff(timed([40] * 5, warning), timed([80] * 5)).passed
    assert not diff(timed([1] * 5), timed([2] * 5, warning)).passed


def test_a_faster_eager_does_not_make_the_other_paths_slower():
    after = scaled(stored("cpu-quiet"), 0.7, paths=["eager"])
    assert found(stored("cpu-quiet"), after) == {("eager", "faster")}


def test_a_run_without_calibration_is_judged_and_says_so():
    result = diff(stored("h200-fusion"), scaled(stored("h200-fusion"), 1.2))
    assert not result.passed and "drift is not allowed for" in report(result)


def test_other_hardware_is_shown_but_not_judged():
    after = scaled(stored("cpu-quiet"), 3)
    after.environment["hardware"]["cpu"] = "another"
    result = diff(stored("cpu-quiet"), after)
    assert result.passed and "+200%, not judged" in report(result)


def test_an_added_op_is_found_with_its_line_of_code():
    eager, inductor = diff(file("cpu-quiet"), file("cpu-added-op")).results
    assert [change.located() for change in eager.changes] == ["net.py:13: a kernel appeared: [sin]"]
    (change,) = inductor.changes
    changed = [line.split() for line in change.code_diff.splitlines() if line[0] in "+-"]
    assert changed == [["+", "auto", "tmp4", "=", "tmp3.sin();"]]
    assert ("eager", "kernel-vanished") in found(file("cpu-added-op"), file("cpu-quiet"))


def test_moved_lines_and_new_generated_names_are_no_change(tmp_path):
    text = file("h200-fusion").read_text()
    text = re.sub(r"(\.py:|tmp|%fusion\.|param_0\.|mul_silu_)(\d+)", r"\g<1>1\2", text)
    (tmp_path / "moved.json").write_text(text)
    assert found(file("h200-fusion"), tmp_path / "moved.json") == set()


def test_a_kernel_split_in_two_is_fused_differently():
    after = stored("cpu-quiet")
    *others, last = after.results[1].kernels
    after.results[1].kernels = [*others, *(replace(last, ops=[op]) for op in last.ops)]
    (change,) = diff(stored("cpu-quiet"), after).results[1].changes
    assert change.message == "fused differently: 1 kernel [relu add] became 2 kernels [relu] [add]"


def test_reordered_code_is_the_same_but_swapped_operands_are_not():
    code = "tmp0 = load(a)\ntmp1 = load(b)\ntmp2 = tmp0 - tmp1"
    reordered = "tmp5 = load(b)\ntmp6 = load(a)\ntmp7 = tmp6 - tmp5"
    swapped = code.replace("tmp0 - tmp1", "tmp1 - tmp0")
    assert meaning(code) == meaning(reordered) and code_diff(code, reordered) == ""
    assert meaning(code) != meaning(swapped)
    assert code_diff(code, swapped).endswith("-tmp2 = tmp0 - tmp1\n+tmp2 = tmp1 - tmp0")


def test_a_new_break_is_a_regression_and_a_moved_or_fixed_one_is_not():
    assert found(file("cpu-quiet"), file("cpu-added-break")) == {("inductor", "new-break")}
    assert diff(file("cpu-added-break"), file("cpu-quiet")).passed
    moved = stored("cpu-breaks")
    row = moved.results[0]
    row.breaks = [replace(site, line=99, statement_line=99) for site in row.breaks]
    assert found(stored("cpu-breaks"), moved) == set()


def test_a_recompile_is_a_regression_and_names_its_guard():
    before, after = (load(DATA / "shapes-format-1.json") for _ in range(2))
    row = after.results[0]
    step = next(step for step in row.steps if not step.compiled)
    step.compiled, step.guard, row.compiles = True, "x.size(0) == 4", row.compiles + 1
    result = diff(before, after)
    assert not result.passed and "now compiles: x.size(0) == 4" in report(result)


@pytest.mark.parametrize("status", ["wrong", "unverified", "crashed", "unsupported", "not_run"])
def test_leaving_ok_is_a_regression_and_returning_is_not(status):
    ok, other = stored("cpu-quiet"), stored("cpu-quiet")
    other.results[1].status = status
    assert not diff(ok, other).passed and diff(other, ok).passed


def test_rows_are_matched_across_devices_and_the_rest_are_listed():
    result = diff(file("h200-fusion"), file("cpu-quiet"))
    assert [row.statuses for row in result.results] == [("ok", "ok"), ("ok", "ok"), ("ok", None)]
    assert "differ in torch (before: 2.11.0, after: 2.14.1)" in report(result)


def test_a_large_diff_fits_a_pull_request_comment():
    before, after = stored("cpu-quiet"), stored("cpu-added-op")
    for run in (before, after):
        run.results = [replace(row, model=f"m{n}") for n in range(300) for row in run.results]
    after.results[-1].status = "wrong"
    comment = report(diff(before, after), format="markdown")
    assert len(comment) < 65_536 and "m299, inductor: it was ok, and is now wrong" in comment


def test_runs_with_nothing_in_common_are_refused():
    with pytest.raises(CrosspathError, match="no row in common"):
        diff(file("cpu-quiet"), file("cpu-breaks"))


def test_the_exit_status_says_whether_anything_regressed(project):
    statuses = [
        project.cli("diff", file("cpu-quiet"), file(name)).returncode
        for name in ("cpu-added-op", "cpu-slower", "absent")
    ]
    assert statuses == [0, 1, 2]


def test_a_diff_can_be_stored_and_shown_again(tmp_path):
    result = diff(file("cpu-quiet"), file("cpu-added-op"))
    (tmp_path / "diff.json").write_text(report(result, format="json"))
    assert report(tmp_path / "diff.json") == report(result)
    assert json.loads(report(result, format="json"))["results"][0]["kernel_counts"] == [30, 31]


def test_a_run_records_a_calibration_for_each_round(project):
    project.model("net.py", "def forward(self, x):\n    return self.proj(x)")
    (row,) = project.rows("run", "net.py", "--paths", "eager", "--device", "cpu").values()
    rounds = {name: len(times) for name, times in row["calibration_ms"].items()}
    assert rounds == dict.fromkeys(("python", "matmul", "memory"), len(row["samples_ms"]))
