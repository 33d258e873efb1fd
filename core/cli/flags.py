"""The flags that commands share, and their way into the Python functions' options."""

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from crosspath.errors import CrosspathError

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL...",
        help="A reference block, FILE.py[:FUNCTION], package.module:FUNCTION, hf:ID or FILE.pt2.",
    ),
]
ModelsOrRun = Annotated[
    list[str], typer.Argument(metavar="MODEL...", help="Models as for `run`, or one stored run.")
]
Paths = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="From eager, inductor, inductor:cudagraphs, inductor:freezing, "
        "inductor:max-autotune, onnx and xla.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="cpu, cuda or cuda:N. Default: the GPU if there is one."),
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="float32, tf32, bfloat16 or float16. Default: as built."),
]
Autocast = Annotated[
    bool, typer.Option("--autocast", help="Keep float32 weights, and autocast to --dtype.")
]
Params = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A size, or an argument for build()."),
]
CompileOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--compile-option",
        metavar="KEY=VALUE",
        help="For torch.compile: mode, dynamic, fullgraph, or a Dynamo or Inductor setting.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="CPU threads for each path. Default: one a core.")
]
Jobs = Annotated[
    int | None, typer.Option(metavar="N", help="How many compile at once. Default: one a CPU.")
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The limit for each path. Default: 600.")
]
Tolerance = Annotated[
    float | None,
    typer.Option(metavar="ERROR", help="The relative error allowed on top of eager's own."),
]
Memory = Annotated[
    float | None,
    typer.Option(metavar="GB", help="Run the paths in turn if together they need more than this."),
]
Seed = Annotated[int, typer.Option(metavar="N", help="Seeds the model's weights and inputs.")]
Cache = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Keep compiler caches here. Default: start cold each time."),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Where to save the run. Default: .crosspath/runs, except for `breaks` and `check`.",
    ),
]
Format = Annotated[str, typer.Option(metavar="NAME", help="table, markdown, csv or json.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 if any row is not ok.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show the stack behind each failure.")]

_WORDS = {"true": True, "false": False, "none": None}


def parse_value(text: str) -> Any:
    """A Python literal if it is one, and otherwise the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def parse_assignments(given: list[str] | None, flag: str) -> dict[str, Any]:
    return {key: parse_value(value) for key, value in split_assignments(given, flag).items()}


def parse_sweep(given: list[str] | None) -> dict[str, list[Any]]:
    return {
        key: [parse_value(value.strip()) for value in values.split(",") if value.strip()]
        for key, values in split_assignments(given, "--sweep").items()
    }


def split_assignments(given: list[str] | None, flag: str) -> dict[str, str]:
    values = {}
    for item in given or ():
        key, equals, value = item.partition("=")
        if not (key.strip() and equals):
            raise CrosspathError(
                f"{flag} {item} is not KEY=VALUE.", f"Write it as {flag} KEY=VALUE."
            )
        values[key.strip()] = value
    return values
