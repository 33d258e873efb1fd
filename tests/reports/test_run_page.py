import csv
import io
import json
from pathlib import Path

import pytest

from crosspath import load, report
from crosspath.base.kernel_records import Kernel
from crosspath.base.notices import notice
from crosspath.base.records import Interval, RunResult
from crosspath.engine.ratios import compare_with_eager
from crosspath.reports.verdict import advise

STORED = Path(__file__).parent.parent / "data" / "run-format-1.json"
HOSTILE = "=1+1 </script> | [red] `x` \x1b[2J\n# end"


def timed(path, milliseconds, status="ok", **more):
    rounds = [[milliseconds * (1 + step / 1000)] for step in range(10)]
    latency = Interval(milliseconds, milliseconds, milliseconds)
    key = {"model": "m", "path": path, "device": "cpu", "dtype": "float32", "interleaved": True}
    key["compiler"] = path.split()[0]
    return RunResult(
        **key, status=status, samples_ms=rounds, latency_ms=latency, compile_s=2.0, **more
    )


@pytest.mark.parametrize(
    "others, advice",
    [
        ([timed("xla", 5)], "Use xla: 2.00× eager's speed, with break-even after 400 calls."),
        ([timed("xla", 9.8)], "Use eager: no verified path is clearly faster."),
        ([timed("xla", 5), timed("onnx", 5.1)], "Use xla (onnx ties with it)"),
        ([timed("xla", 1, "wrong")], "clearly faster. Note that xla gave a wrong answer"),
        ([timed("xla", 1, "unverified")], "clearly faster. Note that xla could not be verified"),
        ([timed("xla", 1, took_effect=False)], "clearly faster. Note that xla did not fully take"),
    ],
)
def test_only_a_verified_path_that_clearly_wins_is_recommended(others, advice):
    rows = [timed("eager", 10), timed("eager #2", 10), *others]
    compare_with_eager(rows)
    assert advice in advise(rows)


def test_advice_from_a_disturbed_run_says_not_to_rely_on_it():
    rows = [timed("eager", 10), timed("xla", 5)]
    compare_with_eager(rows)
    assert "disturbed" not in advise(rows)
    rows[0].notices.append(notice("disturbed", cores=1.0))
    assert "calls. Other work disturbed the timing, so run it again" in advise(rows)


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
    assert r"\</script\> \| \[red\] \`x\`" in markdown and "</script>" not in markdown
    rows = list(csv.DictReader(io.StringIO(report(run, format="csv"))))
    assert len(rows) == len(run.results) and rows[0]["model"].startswith("'=1+1")
    assert float(rows[0]["latency_ms_median"]) == run.results[0].latency_ms.median
    assert json.loads(report(run, format="json"))["results"][0]["model"] == HOSTILE
