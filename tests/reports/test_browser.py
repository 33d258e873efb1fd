"""The HTML report, opened as a file in Chromium."""

import os
import re
import shutil
from dataclasses import replace

import pytest

from crosspath import diff, report

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    named = os.environ.get("CROSSPATH_TEST_BROWSER")
    program = named or next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no chromium on PATH, and CROSSPATH_TEST_BROWSER names none")
    from playwright.sync_api import sync_playwright  # a machine with no browser need not have it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. The test fails on any console message, dialog or request."""
    trouble, file = [], tmp_path / "report.html"

    def open_report(*runs, **options):
        file.write_text(report(*runs, format="html"))
        page = browser.new_page(offline=True, **options)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda sent: sent.url == file.as_uri() or trouble.append(sent.url))
        page.goto(file.as_uri())
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert trouble == []


def test_it_opens_on_the_verdict_and_has_every_section(visit, every_kind):
    page = visit(*every_kind)
    assert [section.get_attribute("id") for section in page.locator("section").all()] == [
        *("verdict", "latency", "compile", "fusion", "roofline"),
        *("shapes", "breaks", "portability", "environment"),
    ]
    verdict = page.locator(".verdict").first
    assert (
        verdict.inner_text().startswith("Every path is right") and verdict.bounding_box()["y"] < 300
    )
    assert "if h.sum() > 0:" in page.locator("#breaks .line.breaks").inner_text()
    assert page.locator("#roofline .marks use").count() > 30
    steps = [step for row in every_kind[1].results for step in row.steps if step.latency_ms]
    assert page.locator("#shapes .ring").count() == sum(step.compiled for step in steps) > 0


def test_clicking_a_line_shows_each_compilers_kernels_side_by_side(visit, stored):
    page = visit(stored("h200-fusion"))
    assert "silu" not in page.locator(".kernels").inner_text()
    page.get_by_role("button", name="mlp.py:20").click()
    eager, inductor, xla = page.locator(".path").all()
    assert "7 kernels" in eager.inner_text()
    assert "def triton_poi_fused__unsafe_view_mul_silu_4" in inductor.locator("pre").inner_text()
    assert "%loop_convert_fusion" in xla.inner_text()
    left, right = inductor.bounding_box(), xla.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    inductor.locator("select").select_option("source, in full")
    assert inductor.locator("pre").inner_text().startswith("import triton")


def test_the_map_works_by_keyboard(visit, stored):
    page = visit(stored("h200-fusion"))
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator(".map button:focus").count():
            break
    for key in ("Home", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert "llama.py:20 rope" in page.locator("[aria-pressed=true]:focus").inner_text()
    assert "10 kernels" in page.locator(".path").first.inner_text()


@pytest.mark.parametrize("scheme, is_dark", [("light", False), ("dark", True)])
def test_it_fits_a_phone_in_either_scheme(visit, every_kind, scheme, is_dark):
    page = visit(*every_kind, viewport={"width": 360, "height": 700}, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == is_dark


def test_a_users_markup_stays_text(visit, hostile, hostile_text, stored):
    page = visit(*hostile, diff(stored("h200-fusion"), hostile[0]))
    page.locator(".map button").last.click()
    assert page.locator("img").count() == 0
    assert page.locator(".kernels pre").first.inner_text() == hostile_text
    for place in ("h1", ".map", "#latency", "#shapes", "#breaks .excerpt", "#portability", "#diff"):
        assert hostile_text in page.locator(place).first.inner_text()


def test_of_2000_kernels_only_a_few_become_elements(visit, stored):
    run = stored("h200-fusion")
    row = run.results[1]
    row.kernels = [replace(row.kernels[0], number=number) for number in range(1, 2001)]
    page = visit(run)
    page.locator(".map button").first.click()
    column = page.locator(".path").nth(1)
    assert "2000 kernels" in column.inner_text() and column.locator(".kernel").count() == 12
    column.get_by_role("button", name="Show more").click()
    assert column.locator(".kernel h5").last.inner_text().startswith("#24 ")


@pytest.fixture
def troubled(stored):
    run = stored("h200-fusion")
    run.results[1].status, run.results[1].reason = "wrong", "output: RMS error 1.2e+00"
    crashed = run.results[2]
    crashed.status, crashed.reason, crashed.stage = "crashed", "died with SIGSEGV", "compile"
    crashed.latency_ms = crashed.speedup = crashed.kernels = None
    return run


def test_on_a_phone_correctness_is_on_the_first_screen_and_a_table_keeps_its_first_column(
    visit, troubled, stored
):
    page = visit(troubled, stored("cpu-quiet"), viewport={"width": 390, "height": 700})
    verdict = page.locator(".verdict").first
    assert "inductor gives a wrong answer; xla crashed" in verdict.inner_text()
    assert sum(verdict.bounding_box()[side] for side in ("y", "height")) < 700
    table = page.locator("#latency .scrolls").nth(2)
    first = table.locator("tbody td").first
    left = first.bounding_box()["x"]
    assert table.evaluate("table => { table.scrollLeft = 9999; return table.scrollLeft }") > 100
    assert (
        first.bounding_box()["x"] == pytest.approx(left, abs=1)
        and first.bounding_box()["width"] < 200
    )


def test_code_wraps_or_widens_and_has_no_scroll_box_of_its_own(visit, stored):
    page = visit(stored("h200-fusion"))
    hidden = """() => [...document.querySelectorAll('.kernels, .kernels *')].filter(e =>
        getComputedStyle(e).overflowY != 'visible' && e.tagName != 'SELECT' &&
        (e.scrollHeight > e.clientHeight + 1 || e.scrollWidth > e.clientWidth + 1)).length"""
    assert page.evaluate(hidden) == 0
    code = page.locator(".kernels pre").first
    narrow = code.bounding_box()["width"]
    page.get_by_label("Wrap code").uncheck()
    assert page.evaluate(hidden) > 0
    page.get_by_label("One path a row").check()
    assert code.bounding_box()["width"] > 1.5 * narrow


def test_picking_a_line_leaves_the_page_where_it_is_and_survives_a_reload(visit, troubled):
    page = visit(troubled, viewport={"width": 390, "height": 700})
    line = page.locator(".map button").nth(1)
    line.evaluate("button => button.scrollIntoView({block: 'end'})")
    before = page.evaluate("scrollY")
    line.click()
    chosen = page.locator(".chosen").inner_text()
    assert page.evaluate("scrollY") == before
    page.reload()
    assert page.locator(".chosen").inner_text() == chosen
    assert line.get_attribute("aria-pressed") == "true"


def test_a_diffs_verdict_says_what_regressed_and_where(visit, stored):
    page = visit(diff(stored("cpu-quiet"), stored("cpu-added-break")))
    assert re.search(
        r"inductor: \w+\.py:\d+: new graph break", page.locator("#verdict").inner_text()
    )


def test_a_machine_keeps_its_letter_in_every_section(visit, stored):
    page = visit(stored("h200-fusion"), stored("cpu-quiet"), stored("cpu-breaks"))
    subtitles = {text for text in page.locator("h3 small").all_inner_texts() if text}
    assert {text.partition(":")[0] for text in subtitles} == {"A", "B"} and len(subtitles) == 2
    assert [title[:2] for title in page.locator("#environment h3").all_inner_texts()][:2] == [
        "A:",
        "B:",
    ]


CUT_OFF = """() => [...document.querySelectorAll('a, p, li, dd, figcaption, .wraps, .w:last-child')]
    .filter(e => e.getBoundingClientRect().right > innerWidth
        || e.clientWidth && e.scrollWidth > e.clientWidth + 1)
    .map(e => e.innerText)"""


def test_at_390_px_no_prose_is_cut_off(visit, every_kind, stored):
    others = [stored(f"cpu-{name}") for name in ("tune", "generate", "watch", "export")]
    others[1].results[0].texts = ["word " * 60]
    page = visit(*every_kind, *others, viewport={"width": 390, "height": 700})
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_all_code_has_a_button_that_copies_it(visit, stored):
    tune = stored("cpu-tune")
    runs = (tune, stored("cpu-export"), stored("h200-fusion"))
    page = visit(*runs, permissions=["clipboard-read", "clipboard-write"])
    assert page.locator(".copy").count() == page.locator("pre").count() > 2
    page.locator("#tune .copy").click()
    page.get_by_text("Copied").wait_for()
    (snippet,) = (row.snippet for row in tune.results if row.chosen)
    assert page.evaluate("navigator.clipboard.readText()").rstrip() == snippet.rstrip()
