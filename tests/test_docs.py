"""The docs' commands parse, their links resolve, and the examples that teach something run."""

import json
import re
import runpy
import shlex
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from crosspath.cli import app
from crosspath.commands import COMMANDS
from crosspath.engine.options import OPTIONS, read_options

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page, *languages):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info in languages]


def example(name, containing):
    return next(block for block in blocks(DOCS / name, "python") if containing in block)


def commands_in(block):
    """The arguments of each crosspath command, without redirections and comments."""
    lines = block.replace("\\\n", " ")
    found = re.findall(r"(?:^|^\$ |&& |/bin/)crosspath ([^&>\n]*)", lines, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


def commands(page):
    return [command for block in blocks(page, "sh", "console") for command in commands_in(block)]


def parse(arguments, monkeypatch):
    """As far as the command line goes before it needs a file or a worker."""

    def check(function, given, printing):
        read_options({key: value for key, value in given.items() if key in OPTIONS})

    monkeypatch.setattr(app, "answer", check)
    name, *rest = arguments
    command = get_command(app.make_app()).commands[name]
    with command.make_context(name, rest) as context:
        if name in COMMANDS:  # the others would start work at once
            command.invoke(context)


@each_page
def test_commands_parse(page, monkeypatch):
    found = commands(page)
    shown = "".join(blocks(page, "sh", "console"))
    assert len(found) == len(re.findall(r"\bcrosspath [a-z]", shown)), "a command was overlooked"
    for arguments in found:
        parse(arguments, monkeypatch)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("crosspath run llama --pahts xla", "--pahts"),
        ("$ crosspath report a --by", "--by"),
        ("crosspath tune net.py \\\n  --dtype bf8  # too few bits", "bf8"),
    ],
)
def test_a_bad_command_would_not_parse(command, complaint, monkeypatch):
    (arguments,) = commands_in(command)
    with pytest.raises(Exception, match=complaint):
        parse(arguments, monkeypatch)


def test_every_command_has_an_example():
    shown = {arguments[0] for page in PAGES for arguments in commands(page)}
    assert shown == set(get_command(app.make_app()).commands)


def anchors(page):
    """As GitHub makes them."""
    titles = [b.content for a, b in pairwise(tokens(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_links_resolve(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = {child.attrs.get("href") or child.attrs.get("src") for child in inline} - {None}
    assert targets
    for target in targets:
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_scripts_that_are_shown_exist():
    named = {name for p in PAGES for name in re.findall(r"\bbenchmarks/[a-z_]+\.py", p.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_python_examples_compile():
    examples = [(page, block) for page in PAGES for block in blocks(page, "python")]
    assert examples
    for page, block in examples:
        compile(block, page.name, "exec")


def test_the_reference_is_up_to_date():
    made = runpy.run_path(str(DOCS / "make_reference.py"))["render"]()
    assert (DOCS / "reference.md").read_text() == made, "run `python docs/make_reference.py`"


def test_the_tutorial(project):
    model, fix = blocks(DOCS / "tutorial.md", "python")
    run, breaks, run_again, record, check = (
        command for block in blocks(DOCS / "tutorial.md", "sh") for command in commands_in(block)
    )
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}

    def output(arguments, code=0):
        done = project.cli(*arguments, env=on_cpu)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def verdicts(table):
        return re.findall(r"^(eager|inductor|onnx|xla)\b.*? +(ok|failed) ?", table, re.MULTILINE)

    project.write("net.py", model, prelude="")
    (shown,) = blocks(DOCS / "tutorial.md", "text")
    printed = output(run)
    assert verdicts(printed)[:4] == verdicts(shown) and len(verdicts(shown)) == 4
    assert all(line in printed for line in shown.splitlines() if line.startswith("- "))
    assert "net.py:12" in output(breaks)

    project.write("net.py", re.sub(r"if h\..*\n.*\n", fix, model), prelude="")
    for arguments in (run_again, record, check):
        output(arguments)
    project.write("net.py", model, prelude="")
    assert "net.py:12" in output(check, code=1)


def test_the_example_path_runs_the_example_model(project):
    project.write("net.py", example("models.md", "def build"))
    env = project.plant_paths(aot=example("contributing.md", "def prepare"))
    arguments = ("--paths", "aot", "--set", "batch=2", "--device", "cpu")
    (row,) = project.rows("run", "net.py", *arguments, env=env).values()
    assert (row["status"], row["params"]) == ("ok", {"batch": 2})
    assert row["missing"]["kernel_count"] == "this path does not count its kernels"


def test_the_example_command_works_as_written(project, package_copy):
    files = re.findall(
        r"```python\n# (?:core/)?(\S+\.py)\n(.*?)```", (DOCS / "contributing.md").read_text(), re.S
    )
    assert len(files) == 5
    for name, source in files:
        (package_copy / name).parent.mkdir(exist_ok=True)
        with (package_copy / name).open("a") as file:
            file.write(source)
    env = {"PYTHONPATH": str(package_copy.parent)}
    flags = ("--paths", "eager", "--device", "cpu", "--out", "kept")
    done = project.spawn("warmup", "rmsnorm", *flags, "--format", "json", env=env)
    (row,) = json.loads(done.stdout)["results"]
    assert row["status"] == "ok" and row["after_sleep_ms"] > 0
    for format in ("table", "markdown", "csv", "html"):
        page = project.spawn("report", "kept", "--format", format, env=env).stdout
        assert re.search("after.sleep", page), format
