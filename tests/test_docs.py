"""The examples in the docs run."""

import re
import shlex
from pathlib import Path

import typer.main

from crosspath.cli.commands import app

DOCS = Path(__file__).parent.parent / "docs"


def first_example(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_example_path_runs_the_example_model(project):
    project.write("net.py", first_example("models.md"))
    env = project.plant_paths(aot=first_example("extending.md"))
    arguments = ("--paths", "aot", "--set", "batch=2", "--device", "cpu")
    (row,) = project.rows("run", "net.py", *arguments, env=env).values()
    assert (row["status"], row["params"]) == ("ok", {"batch": 2})
    assert row["missing"]["kernel_count"] == "this path does not count its kernels"


def commands(text):
    """The arguments of each crosspath command in a page's shell blocks."""
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    found = re.findall(r"(?:^|[ /])crosspath ([a-z][^&>#\n]*)", "\n".join(blocks), re.MULTILINE)
    return [shlex.split(command) for command in found]


def test_every_command_in_the_docs_has_flags_that_exist():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md")]
    listed = [command for page in pages for command in commands(page.read_text())]
    assert len(listed) > 15
    for name, *arguments in listed:
        typer.main.get_command(app).commands[name].make_context(name, arguments)
