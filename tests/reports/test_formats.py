import csv
import html
import io
import json

import pytest

from crosspath import diff, report
from crosspath.base.notices import notice
from crosspath.base.stats import Interval
from crosspath.commands.check.records import CheckResult
from crosspath.records.kernels import Collective
from crosspath.records.measurements import Location
from crosspath.records.run import Run


@pytest.fixture
def with_diff(hostile, stored):
    return [*hostile, diff(stored("h200-fusion"), hostile[0])]


def test_a_users_markup_stays_text_in_a_table_and_in_markdown(with_diff):
    for run in with_diff:
        assert "</script>" in report(run) and "[red]" in report(run)
        parts = report(run, format="markdown").split("```")
        prose = "".join(parts[::2])
        assert r"\</script\>" in prose and r"\| \[red\]" in prose and "</script>" not in prose


def test_a_users_markup_stays_text_for_programs(with_diff, hostile_text):
    for run in with_diff:
        cells = [cell for row in csv.reader(io.StringIO(report(run, format="csv"))) for cell in row]
        assert f"'{hostile_text}" in cells and not any(cell.startswith("=") for cell in cells)
        assert json.loads(report(run, format="json"))["results"][0]["model"] == hostile_text


def test_a_users_markup_stays_text_in_html_and_in_a_notebook(with_diff):
    for run in with_diff:
        for page in (report(run, format="html"), run._repr_html_()):
            assert "=1+1 &lt;/script&gt;" in page and "<img" not in page and "<!--" not in page


def test_a_notebook_gets_a_table_and_no_script(stored):
    fragment = stored("cpu-quiet")._repr_html_()
    assert ">inductor</td>" in fragment and "<script" not in fragment


def test_html_says_what_the_text_page_says(stored):
    run = stored("h200-fusion")
    run.command = "run"
    eager, inductor, xla = run.results
    eager.tokens_per_s, eager.collectives = 12345.0, [Collective("all-reduce", 4_000_000, 0.5)]
    inductor.path, inductor.quantize, inductor.quantization_error = "inductor+int8", "int8", 0.0123
    inductor.latency_ms, inductor.missing = None, {"latency_ms": "it kept compiling"}
    inductor.memory_basis, inductor.notes = "estimate, from XLA", ["a note"]
    inductor.notices = [notice("memory-estimated")]
    xla.status, xla.reason, xla.location = "wrong", "off", Location("mlp.up", "by a lot")
    xla.speedup, xla.warnings = Interval(2, 2, 2), ["disturbed"]
    text, page = report(run), html.unescape(report(run, format="html"))
    for said in (
        *("12,345", "all-reduce", "4.0 MB", "1.2e-2", "no latency: it kept compiling", "a note"),
        *("memory is an estimate", "first goes wrong in mlp.up", "disturbed"),
    ):
        assert said in text and said in page
    assert "missing: it kept compiling" in page


def test_a_run_in_which_nothing_worked_has_a_page(every_kind):
    for run in every_kind:
        kind = type(run.results[0])
        key = {"model": "m", "path": "xla", "device": "cpu", "dtype": "", "reason": "no such op"}
        more = {"strategy": "static"} if run.command == "shapes" else {}
        run.results, run.environment = [kind(**key, **more, status="failed")], {}
        assert "no such op" in report(run, format="html")


def test_check_and_one_kernel_have_pages(stored):
    row = CheckResult(model="m", path="dynamo", device="cpu", dtype="float32", status="ok")
    check = Run(command="check", complete=True, environment={}, results=[row])
    assert "1 of 1 model failed" in report(check, format="html")
    assert "\n    xnumel = 2048\n" in report(stored("h200-fusion"), format="html", show=1)
    assert "mlp.gate" in report(stored("h200-fusion"), format="html", by="module")


def test_the_list_of_models_has_a_page(project):
    done = project.cli("models", "--format", "html", env={"PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("<!DOCTYPE html>") and ">llama</td>" in done.stdout
