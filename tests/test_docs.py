"""The examples in the docs run."""

import re
from pathlib import Path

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
