import csv
import io
import json
from pathlib import Path

import pytest

from crosspath import load, report
from crosspath.analysis.speedups import compare_with_eager
from crosspath.base.notices import notice
from crosspath.base.stats import Interval
from crosspath.commands.shapes.records import ShapesResult
from crosspath.records.checks import Step, Trial
from crosspath.records.kernels import Kernel
from crosspath.records.measurements import RunResult
from crosspath.records.run import Run
from crosspath.reports import FORMATS
from crosspath.reports.verdict import advise
from planted_rows import row_of

STORED = Path(__file__).parent.parent / "data" / "run-format-1.json"
HOSTILE = "=1+1 </script> | [red] `x` \x1b[2J\n# end"


def timed(path, milliseconds, status="ok", **more):
    rounds = [[milliseconds * (1 + step / 1000)] for step in range(10)]
    latency = Interval(milliseconds, milliseconds, milliseconds)
    key = {"model": "m", "path": path, "device": "cpu", "dtype": "float32", "interleaved": True}
    key["compiler"] = path.split()[0]
    return row_of(
        RunResult,
        **key,
        status=status,
        samples_ms=rounds,
        latency_ms=latency,
        compile_s=2.0,
        **more,
    )


FINDING = {
    "trials": [Trial("ties", status="ok"), Trial("repeated indices", status="wrong", reason="off")]
}


@pytest.mark.parametrize(
    "others, advice",
    [
        ([timed("xla", 5)], "Use xla: 2.00× eager's speed, with break-even after 400 calls."),
        (
            [timed("xla", 5, trials=[Trial("ties", status="ok")])],
            "right on the example and 1 other input.",
        ),
        ([timed("xla", 9.8)], "right on the one input that was checked. Use eager"),
        ([timed("xla", 5), timed("onnx", 5.1)], "400 calls. It ties with onnx."),
        ([timed("xla", 5, complexity=3), timed("inductor", 5.1)], "ties with xla, and is simpler"),
        ([timed("xla", 1, "wrong")], "xla gives a wrong answer. Use eager"),
        ([timed("xla", 1, "imprecise")], "xla loses too much to rounding. Use eager"),
        ([timed("xla", 1, "unverified")], "xla could not be verified. Use eager"),
        ([timed("xla", 1, **FINDING)], "but is wrong on repeated indices. Use eager"),
        (
            [timed("xla", 1, trials=[*FINDING["trials"], Trial("empty", status="unsupported")])],
            "is wrong on repeated indices, and refuses 1 of 1 other input.",
        ),
        ([timed("xla", 1, took_effect=False)], "clearly faster. xla did not fully take effect"),
        ([timed("xla", 1, notices=[notice("eager-overflows")])], "No path can be recommended"),
    ],
)
def test_only_a_verified_path_that_clearly_wins_is_recommended(others, advice):
    rows = [timed("eager", 10), timed("eager #2", 10), *others]
    compare_with_eager(rows)
    assert advice in advise(rows).text


@pytest.mark.parametrize("how", ["disturbed", "unsteady", "stopped"])
def test_rows_that_were_not_fairly_compared_give_no_winner_and_no_ratio(how):
    rows = [timed("eager", 700), timed("xla", 1)]
    if how == "disturbed":
        rows[1].notices.append(notice("disturbed", cores=1.0))
    elif how == "unsteady":
        rows[1].latency_ms = Interval(1, 0.9, 128)
    if how != "stopped":
        compare_with_eager(rows)
    page = str(Run(command="run", environment={}, results=rows))
    assert advise(rows).use is None and "There is no winner" in " ".join(page.split())
    assert "×" not in page and "12700%" not in page


def test_every_format_has_the_verdict_and_it_draws_on_shapes():
    rows = [timed("eager", 10), timed("onnx", 2), timed("inductor", 5)]
    compare_with_eager(rows)
    key = {"model": "m", "device": "cpu", "dtype": "float32", "compiler": "onnx"}
    steps = [Step(label="", status=status) for status in ("ok", "unsupported", "unsupported")]
    swept = [
        row_of(ShapesResult, **key, path="onnx", status="unsupported", steps=steps),
        row_of(ShapesResult, **key, path="onnx:dynamic", status="ok", steps=steps[:1] * 3),
    ]
    runs = [
        Run(command=c, environment={}, results=r) for c, r in (("run", rows), ("shapes", swept))
    ]
    assert "Use onnx" in report(runs[0])
    for format in FORMATS:
        said = " ".join(report(*runs, format=format).split())
        assert "onnx is right on 1 and refuses 2 of 3 calls; onnx:dynamic is" in said, format
        assert "Use inductor" in said and "Use onnx" not in said


def test_a_kernel_total_above_the_latency_is_explained():
    row = timed("xla", 1, kernels=[Kernel(name="k", kind="library", time_ms=3.0)])
    assert "more than a call's latency" in " ".join(
        str(Run(command="fusion", environment={}, results=[row])).split()
    )


def test_no_control_character_of_a_users_reaches_the_terminal():
    run = Run(command="run", environment={}, results=[timed("eager", 1, "failed")])
    run.results[0].model = run.results[0].reason = "a\x1b[2J\x9b\u202eb"
    for format in FORMATS:
        assert not {"\x1b", "\x9b", "\u202e"} & set(report(run, format=format)), format
    assert json.loads(report(run, format="json"))["results"][0]["model"] == run.results[0].model


def test_the_widest_table_fits_100_columns():
    run = load(STORED)
    for row in run.results:
        row.path, row.status = "inductor:max-autotune", "unsupported"
        row.kernel_count, row.payback_calls, row.compile_s = 12345, 87_654_321, 1234.5
        row.latency_ms, row.reason = Interval(123456.7, 10, 300000), "why" * 99
    assert max(map(len, report(run).splitlines())) <= 100


def test_a_long_list_of_kernels_breaks_no_name_and_is_summed_up():
    run, row = load(STORED), timed("xla", 5)
    run.command, run.results = "kernels", [row]
    line = "timm/a_module_with_a_very_long_name.py:250"
    figures = {"bytes_read": 10**6, "bytes_written": 0, "flops": 10**5, "share_of_limit": 1.0}
    like = {"kind": "library", "library": "oneDNN or ATen", "lines": [line], "limit": "launches"}
    row.kernels = [
        Kernel(number=n, name="x" * 60, ops=[op], time_ms=n / 1000, **like, **figures)
        for n, op in enumerate(["upsample_bilinear2d", "_native_batch_norm_legit"] * 50, 1)
    ]
    listed, summed = report(run).split("Where most of the time goes")
    assert max(map(len, report(run).splitlines())) <= 100
    assert listed.count("upsample_bilinear2d") == 50 and listed.count(":250") == 100
    assert summed.splitlines()[4].split()[::2][:2] == ["100", "batch_norm"]


def test_a_figure_that_was_not_measured_is_shown_as_missing_with_its_reason():
    assert "onnx: no memory: WebGpuExecutionProvider does not report" in report(STORED)


def test_users_text_stays_text_in_every_format():
    run = load(STORED)
    for row in run.results:
        row.model = row.path = row.reason = HOSTILE
        row.status = "failed"
    table, markdown = report(run), report(run, format="markdown")
    assert "[red]" in table and "\x1b" not in table and "\n# end" not in table + markdown
    assert r"\</script\> \| \[red\] `x`" in markdown and "</script>" not in markdown
    rows = list(csv.DictReader(io.StringIO(report(run, format="csv"))))
    assert len(rows) == len(run.results) and rows[0]["model"].startswith("'=1+1")
    assert float(rows[0]["latency_ms_median"]) == run.results[0].latency_ms.median
    assert json.loads(report(run, format="json"))["results"][0]["model"] == HOSTILE
