import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from crosspath import report
from crosspath.reports import FORMATS

RUNS = Path(__file__).parent.parent / "data" / "runs"
WITHOUT_TORCH = """
import json, sys
import crosspath
from crosspath.cli import app
from crosspath.reports import FORMATS
pages = {name: crosspath.report(*sys.argv[1:], format=name) for name in FORMATS}
crosspath.diff(*sys.argv[1:])
print(json.dumps([pages, sorted({"torch", "jax", "onnxruntime"} & set(sys.modules))]))
"""


def test_a_gpu_run_and_a_cpu_run_make_one_report_without_torch(tmp_path):
    files = [RUNS / "h200-fusion.json", RUNS / "cpu-quiet.json"]
    command = [sys.executable, "-c", WITHOUT_TORCH, *files]
    pages, imported = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert imported == []
    for page in pages.values():
        assert "NVIDIA H200" in page and "AMD EPYC" in page and "differ in their models" in page


@pytest.fixture
def two_machines(stored):
    gpu, cpu = stored("h200-fusion"), stored("cpu-quiet")
    for row in cpu.results:
        row.model = "llama-8b"
    return gpu, cpu


def test_one_table_has_each_machines_latency(two_machines):
    lines = report(*two_machines, format="markdown").splitlines()
    assert "| model | path | A: cuda | B: cpu |" in lines
    assert "| llama-8b | eager | 1.78 ±12% | 1.34 ±1% |" in lines
    assert "| llama-8b | xla | 1.77 ±3% (tie) | – |" in lines
    rows = csv.DictReader(io.StringIO(report(*two_machines, format="csv")))
    assert {(r["run"], r["hardware"]) for r in rows} == {("A", "NVIDIA H200"), ("B", "AMD EPYC")}


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_warns_of_what_differs(two_machines, format):
    page = report(*two_machines, format=format)
    for what in ("precision (A: bfloat16, B: float32)", "weights or inputs", "torch (A: 2.11.0"):
        assert f"differ in {what}" in page


def test_like_runs_get_no_warning_until_a_setting_differs(stored):
    first, second = stored("cpu-quiet"), stored("cpu-busy")
    assert "Side by side" in report(first, second) and "Warning" not in report(first, second)
    second.environment["settings"]["threads"] = 8
    assert "differ in threads (A: 1, B: 8)" in report(first, second)


def test_shards_read_as_the_whole_suite(stored):
    whole, first, second = (stored("cpu-quiet") for _ in range(3))
    for row in second.results:
        row.model = "other.py"
    whole.results += second.results
    for format in ("table", "markdown", "csv", "html"):
        assert report(first, second, format=format) == report(whole, format=format)
    assert len(first.results) == 2
