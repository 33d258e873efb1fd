"""The flags that commands share, and their way into the Python functions' options."""

import ast
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from crosspath.errors import CrosspathError
from crosspath.reports import FORMATS

Models = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL",
        help="A reference block, FILE.py[:FUNCTION], package.module:FUNCTION, hf:ID or FILE.pt2.",
    ),
]
Sweep = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=A,B,C",
        help="The sizes to call with. Keys with equally many values move together.",
    ),
]
By = Annotated[str, typer.Option(metavar="SIDE", help="The fusion map's rows: line or module.")]
ModelsOrRun = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="Models as for `run`, or one stored run.")
]


def _flag(kind: Any, help: str, metavar: str, *names: str, default: Any = None) -> tuple[Any, Any]:
    return Annotated[kind | None, typer.Option(*names, metavar=metavar, help=help)], default


def _switch(help: str, *names: str) -> tuple[Any, Any]:
    return Annotated[bool, typer.Option(*names, help=help)], False


# Each flag's annotation and default, in the order in which --help lists them.
_SHARED = {
    "paths": _flag(
        str,
        "From eager, inductor, inductor:cudagraphs, inductor:freezing, inductor:max-autotune, "
        "inductor:triton-only, onnx, onnx:PROVIDER, xla and torch:BACKEND.",
        "A,B",
    ),
    "device": _flag(str, "cpu, cuda, cuda:N or xpu. Default: the GPU if there is one.", "A,B"),
    "dtype": _flag(str, "float32, tf32, bfloat16 or float16. Default: as built.", "NAME"),
    "autocast": _switch("Keep float32 weights, and autocast to --dtype.", "--autocast"),
    "quantize": _flag(str, "Quantise the linear layers: int8, int4 or fp8.", "NAME"),
    "train": _switch("Training mode: each call is a forward and a backward pass.", "--train"),
    "ranks": _flag(int, "Split the model over this many processes or GPUs, by its plan.", "N"),
    "params": _flag(list[str], "A size, or an argument for build().", "KEY=VALUE", "--set"),
    "inputs": _flag(Path, "Take the inputs from a .safetensors or .npz file.", "FILE"),
    "random_weights": _switch("Build an hf: model from its config alone.", "--random-weights"),
    "trust_remote_code": _switch("Let an hf: repository's own code run.", "--trust-remote-code"),
    "compile_options": _flag(
        list[str],
        "For torch.compile: mode, dynamic, fullgraph, or a Dynamo or Inductor setting.",
        "KEY=VALUE",
        "--compile-option",
    ),
    "threads": _flag(int, "CPU threads for each path. Default: one a core.", "N"),
    "jobs": _flag(int, "How many compile at once. Default: one a CPU.", "N"),
    "timeout": _flag(float, "The limit for each path. Default: 600.", "SECONDS"),
    "tolerance": _flag(float, "The relative error allowed on top of eager's own.", "ERROR"),
    "memory": _flag(float, "Run the paths in turn if together they need more than this.", "GB"),
    "seed": _flag(int, "Seeds the model's weights and inputs.", "N", default=0),
    "cache": _flag(Path, "Keep compiler caches here. Default: start cold each time.", "DIR"),
    "out": _flag(
        Path, "Where to save the run. Default: .crosspath/runs, except for breaks and check.", "DIR"
    ),
    "shard": _flag(str, "Take only the Ith of every N models, counting from 1.", "I/N"),
    "resume": _switch("Keep the models that the run in --out finished.", "--resume"),
    "format": _flag(str, f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}.", "NAME", default="table"),
    "strict": _switch("Exit with 1 if any row is not ok.", "--strict"),
    "quiet": _switch("Show no progress.", "--quiet", "-q"),
    "traceback": _switch("Show the stack behind each failure.", "--traceback"),
}
Command = TypeVar("Command", bound=Callable[..., None])


def shared(*only: str, without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Adds shared flags to a command, which receives them as keyword arguments."""

    def add(command: Command) -> Command:
        own = [p for p in signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        left_out = {*without, *(parameter.name for parameter in own)}
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in _SHARED.items()
            if name not in left_out and name in (only or _SHARED)
        ]
        command.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return add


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
