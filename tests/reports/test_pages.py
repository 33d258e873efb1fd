"""What the pages say, in text and in HTML alike."""

import csv
import html
import io
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from crosspath import diff, load, report
from crosspath.analysis.roofline import classify_bound
from crosspath.base.notices import notice
from crosspath.engine.jobs import note
from crosspath.records.checks import Step, Trial
from crosspath.reports.notices import sentence
from planted_rows import changed

DATA = Path(__file__).parent.parent / "data"


@pytest.fixture(params=["table", "html"])
def read(request):
    """A report's words, with a line for each paragraph, bullet or row."""

    def words(*runs):
        page = report(*runs, format=request.param)
        if request.param == "table":
            return re.sub(r"[ ]+", " ", re.sub(r"(?<=[^\n]{70})\n(?![\n-])", " ", page))
        page = re.sub(r"<(script|svg)\b.*?</\1>", "", page.partition("<main>")[2], flags=re.DOTALL)
        page = re.sub(r"<[^>]*>", "", re.sub(r"</(td|th|dt)>", " ", page))
        return html.unescape(re.sub(r"\n+", "\n", page))

    return words


def disturb(run):
    for number, row in enumerate(run.results):
        note(row, notice("disturbed", cores=1.0 + number * (run.command == "tune")))
    run.verdicts = []
    return run


@pytest.mark.parametrize(
    "name, verdict",
    [
        ("cpu-tune", "Use onnx: 0.0450 ms a call, 4.52× the speed"),
        ("cpu-generate", "Every path is right on the one input that was checked. Use onnx: 2.06×"),
        ("cpu-watch", "The program exited with 3 after"),
        ("cpu-export", "Exported onnx to exported."),
    ],
)
def test_a_page_opens_with_its_verdict(read, stored, name, verdict):
    lines = [line for line in read(stored(name)).splitlines() if line not in ("", "Verdict")]
    assert lines[1].startswith(verdict)


@pytest.mark.parametrize("name", ["cpu-tune", "cpu-generate", "cpu-watch"])
def test_a_table_is_on_the_terminals_first_screen(stored, name):
    assert any(line.startswith("-----") for line in report(stored(name)).splitlines()[:10])


@pytest.mark.parametrize("name", ["cpu-tune", "cpu-generate"])
def test_the_winner_is_marked(read, stored, name):
    assert re.findall(r"(\S+) \(winner\)", read(stored(name))) == ["onnx"]
    assert '<tr class="winner"><td class="w">onnx' in report(stored(name), format="html")


@pytest.mark.parametrize(
    "rivals, why",
    [
        ({"eager": "slower", "inductor": "slower"}, "clearly faster than eager and inductor."),
        ({"eager": "slower", "xla": "tied"}, "simplest of the fastest, in a tie with xla."),
        ({"xla": "no_gain"}, "beat the default clearly, and xla did not."),
        ({}, "the only finalist that qualifies."),
    ],
)
def test_tune_says_why_the_winner_won(read, stored, rivals, why):
    run = stored("cpu-tune")
    assert "Why it won is missing" in read(run)
    run.environment["tuning"]["rivals"] = rivals
    assert why in read(run)


def test_a_deep_caches_limits_are_left_to_the_manifest():
    said = sentence(notice("export-limits", limits=[f"x{n} >= 1" for n in range(130)]))
    assert said.endswith("x7 >= 1; and 122 more in manifest.json")


def test_tune_names_the_candidates_that_were_not_tried(read, stored):
    run = stored("cpu-tune")
    assert "2 more, whose names the run was stored without" in read(run)
    run.environment["tuning"]["untried_candidates"] = ["xla", "inductor:aot"]
    assert "Not tried, as they would not have fitted, by estimate: xla and inductor:aot." in read(
        run
    )


def test_generate_shows_each_prompt_before_its_text(read, stored):
    run = stored("cpu-generate")
    assert "stored without its prompts" in read(run)
    for row in run.results:
        row.prompts = ["In <b>Paris</b>"]
    page = read(run)
    assert page.index("In <b>Paris</b>") < page.index("the French Republic")
    run.results[1].texts = ["\n" * 12]
    assert "(white space only)" in read(run)


def test_token_ids_and_plots_stay_out_of_the_terminal(stored):
    ids = stored("cpu-generate-ids")
    assert ids.results[0].text[:14] not in report(ids) and "random tokens" in report(ids)
    for run in (ids, stored("cpu-tune")):
        assert " |" not in report(run) and '<figure class="plot">' in report(run, format="html")


@pytest.mark.parametrize("code, said", [(0, "exited with 0"), (-9, "was ended by SIGKILL")])
def test_watch_shows_how_the_program_ended_above_all_its_processes(read, stored, code, said):
    run = stored("cpu-watch")
    run.results[0].exit_code = code
    run.results.append(changed(run.results[0], pid=1, breaks=[]))
    page = read(run)
    assert page.count(said) == 1 and page.index(said) < page.index("recompiles")


def test_a_program_that_failed_has_no_good_verdict(stored):
    run = stored("cpu-watch")
    row = run.results[0]
    row.breaks, row.recompiles = [], []
    assert "verdict good" not in report(run, format="html")
    row.exit_code = 0
    assert "verdict good" in report(run, format="html")


def test_the_timeline_has_an_axis_in_seconds(stored):
    run = stored("cpu-watch")
    run.environment["watch"]["seconds"] = 40
    ticks = re.findall(r'<text x="([\d.]+)%"[^>]*>(\d+) s<', report(run, format="html"))
    assert [(float(at), int(s)) for at, s in ticks] == [(25 * n, 10 * n) for n in range(5)]


@pytest.mark.parametrize(
    "name, command",
    [
        *(("cpu-tune", "tune"), ("cpu-generate", "generate"), ("cpu-quiet", "run")),
        *(("h200-fusion", "fusion"), ("h200-fusion", "kernels"), ("h200-fusion", "run")),
    ],
)
def test_no_ratio_or_conclusion_is_drawn_from_disturbed_timing(read, stored, name, command):
    run = stored(name)
    run.command = command
    for row in run.results:
        row.tokens_per_s = row.tokens_per_s or 100.0
        row.kernels = row.kernels and [replace(k, resources=None) for k in row.kernels]
    drawn = r"\d×[ ,\n]|\(winner|Use \w|bound by \w+:|\d+% (?:to|mem|FLOP)|\d+%\s*\n| compute\b"
    assert re.search(drawn, read(run))
    page = re.sub(r"±\d+%", "", read(disturb(run)))
    assert not re.findall(drawn, page) and "disturbed" in page.lower()


def test_the_only_path_that_qualifies_gets_no_bound_from_disturbed_timing(read, stored):
    run = disturb(stored("cpu-quiet"))
    run.results[1].status = "wrong"
    assert "Use eager, the only path that qualifies.\n" in read(run)
    classify_bound(row := changed(run.results[0], bound_by=None), row.roofline)
    assert row.bound_by is None and row.missing["bound_by"] == "the timing was disturbed"


def test_a_cpu_is_not_bound_by_launches(read, stored):
    run = stored("cpu-quiet")
    for row in run.results:
        row.bound_by = "launches"
    run.verdicts = []
    assert "bound by overhead" in read(run) and "launches" not in read(run)


def test_a_refused_shape_is_not_counted_as_a_wrong_answer(read, stored):
    page = read(load(DATA / "shapes-format-1.json"))
    assert "onnx is right on 1 and refuses 4 of 5 calls" in page and "1 of 5" not in page
    export = stored("cpu-export")
    export.results[0].steps[1].status = "unsupported"
    assert "refused" in read(export) and "1 of 2" not in read(export)


@pytest.mark.parametrize("name", ["cpu-tune", "cpu-export"])
def test_calls_that_passed_are_not_also_said_to_be_untried(read, stored, name):
    run = stored(name)
    for row in run.results:
        note(row, notice("other-calls", count=1, of=2))
    assert "were not tried" not in read(run)
    for row in run.results:
        row.steps = []
    assert "were not tried" in read(run)


def test_only_what_was_ok_counts_as_passed(read, stored):
    run = stored("cpu-tune")
    (winner,) = (row for row in run.results if row.chosen)
    winner.steps.append(Step(label="late"))
    winner.trials.append(Trial("ties", status="unverified"))
    assert "it passed 2 calls and 5 trials." in read(run)


def with_five_rows(run):
    row = run.results[-1]
    run.results += [changed(row, path=f"other{n}", notices=[], warnings=[]) for n in range(4)]
    for each in run.results:
        note(each, notice("random-weights"), notice("training-mode"))
    run.verdicts = []
    return run


def with_five_breaks(run):
    row = run.results[0]
    row.breaks = [replace(row.breaks[-1], line=n, source=f"x{n}") for n in range(5)]
    return run


def with_a_failure(run):
    row = run.results[-1]
    row.status, row.stage, row.reason = "failed", "compile", "the compiler had no rule for this op"
    row.latency_ms = row.compile_s = row.kernels = row.bound_by = None
    run.verdicts = []
    return run


REPEATING = {
    "shapes": lambda stored: load(DATA / "shapes-format-1.json"),
    "kernels": lambda stored: with_five_rows(replace(stored("h200-fusion"), command="kernels")),
    "disturbed": lambda stored: disturb(with_five_rows(stored("cpu-quiet"))),
    "failed": lambda stored: with_a_failure(stored("h200-fusion")),
    "export": lambda stored: with_five_rows(stored("cpu-export")),
    "tune": lambda stored: disturb(stored("cpu-tune")),
    "breaks": lambda stored: with_five_breaks(stored("cpu-breaks")),
    "watch": lambda stored: with_five_breaks(stored("cpu-watch")),
}


@pytest.mark.parametrize("case", REPEATING)
def test_no_sentence_stands_four_times(read, stored, case):
    run = REPEATING[case](stored)
    page = read(run).lower()
    sentences = [text for row in run.results for text in (*row.warnings, *row.notes, row.reason)]
    sentences += [step.reason for row in run.results for step in getattr(row, "steps", ())]
    sentences += [found.fix for row in run.results for found in getattr(row, "breaks", None) or ()]
    sentences += ["passed in a fresh process", "the timing was disturbed", "other processes kept"]
    counts = Counter({text: page.count(text.lower()) for text in filter(None, sentences)})
    assert 0 < max(counts.values()) < 4, counts


def test_backticks_become_code_in_html_and_in_markdown(stored):
    run = stored("cpu-watch")
    run.results[0].warnings = ["try `a<b` or ``c``"]
    page = report(run, format="html").rpartition("<script>")[0]
    assert "`" not in page and "<code>a&lt;b</code> or <code>c</code>" in page
    assert r"\`a\<b\` or ``c``" in report(run, format="markdown")


def test_csv_splits_intervals_and_pairs_and_leaves_out_what_is_deep(stored):
    def columns(run):
        return set(next(csv.reader(io.StringIO(report(run, format="csv")))))

    tune, changes = columns(stored("cpu-tune")), diff(stored("cpu-quiet"), stored("cpu-slower"))
    assert {"search_ms_low", "back_to_back_ms_median", "trials", "time_by_limit"} <= tune
    assert not tune & {"samples_ms", "calibration_ms", "steps", "kernels", "files", "notices"}
    assert {"status_before", "latency_ms_after_high", "kernels_after"} <= columns(changes)
