"""The options that commands share, checked before anything starts."""

import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from crosspath import machine
from crosspath.errors import CrosspathError, one_of, suggest
from crosspath.models.workload.recipe import Recipe, parse_recipes, with_loading_options
from crosspath.suites import read_shard, share_of

DTYPES = ("float32", "tf32", "bfloat16", "float16")
QUANTISATIONS = ("int8", "int4", "fp8")
DEFAULT_TIMEOUT_S = 600.0
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_SHAPE_THE_WORKLOAD = (
    *("dtype", "autocast", "quantize", "train", "ranks"),
    *("inputs", "random_weights", "trust_remote_code", "seed"),
)
_DO_NOT_GO_WITH = {
    "--autocast": ("quantize",),
    "--locate": ("ranks",),
    "--quantize": ("ranks",),
    "--target": ("ranks", "quantize"),
    "--train": ("ranks", "quantize"),
    "breaks": ("ranks", "resume"),
    "check": ("ranks", "resume"),
    "portability": ("resume",),
    "shapes": ("ranks", "quantize", "inputs"),
    "survey": ("resume",),
}


class Options(TypedDict, total=False):
    """Keyword arguments of the Python functions: the command line's flags, `--set` as `params`."""

    paths: str | Sequence[str] | None
    device: str | Sequence[str] | None
    dtype: str | None
    autocast: bool
    quantize: str | None
    train: bool
    ranks: int | None
    inputs: str | os.PathLike[str] | None
    random_weights: bool
    trust_remote_code: bool
    locate: bool
    shard: str | None
    resume: bool
    params: Mapping[str, Any] | None
    compile_options: Mapping[str, Any] | None
    threads: int | None
    jobs: int | None
    timeout: float | None
    tolerance: float | None
    memory: float | None
    seed: int
    cache: str | os.PathLike[str] | None
    warm_cache: bool
    out: str | os.PathLike[str] | None
    progress: bool


@dataclass(frozen=True)
class Settings:
    paths: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu",)
    dtype: str | None = None
    autocast: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    compile_options: dict[str, Any] = field(default_factory=dict)
    threads: int = 1
    jobs: int = 1
    timeout: float = DEFAULT_TIMEOUT_S
    tolerance: float | None = None
    memory_gb: float | None = None
    seed: int = 0
    cache: Path | None = None
    warm_cache: bool = False
    out: Path | None = None
    progress: bool = True
    quantize: str | None = None
    train: bool = False
    inputs: str | None = None
    random_weights: bool = False
    trust_remote_code: bool = False
    locate: bool = False
    ranks: int = 1
    shard: tuple[int, int] | None = None
    resume: bool = False
    # Progress counts from here, through every part of a command.
    started: float = field(default_factory=time.monotonic, compare=False)

    def clash(self, other: str) -> str | None:
        """An option in use that does not go with this command or flag."""
        in_use = vars(self) | {"ranks": self.ranks > 1}
        return next((name for name in _DO_NOT_GO_WITH.get(other, ()) if in_use[name]), None)

    def refuse_clash(self, other: str) -> None:
        if name := self.clash(other):
            raise CrosspathError(f"--{name} does not go with {other}.", f"Leave --{name} out.")

    def workload_flags(self) -> list[str]:
        """The flags that would make the same workload, for a command that we suggest."""
        words = []
        for flag, values in (("--set", self.params), ("--compile-option", self.compile_options)):
            words += [word for key, value in values.items() for word in (flag, f"{key}={value}")]
        for name in _SHAPE_THE_WORKLOAD:
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            if value != getattr(Settings, name):
                words += [flag] if value is True else [flag, str(value)]
        return words

    def recipes(
        self, models: Any, root: Path | None = None, optional: Iterable[str] = ()
    ) -> list[Recipe]:
        return share_of(
            self.applied_to(parse_recipes(models, self.params, root, optional)), self.shard
        )

    def applied_to(self, recipes: Sequence[Recipe]) -> list[Recipe]:
        loading = (self.random_weights, self.trust_remote_code, self.inputs)
        return [replace(r, train=self.train) for r in with_loading_options(recipes, *loading)]


def read_options(options: Options) -> Settings:
    for name in options:
        if name not in Options.__annotations__:
            close = suggest(name, Options.__annotations__)
            raise CrosspathError(f"there is no option {name!r}.{close}")
    autocast = options.get("autocast", False)
    cache, out = options.get("cache") or os.environ.get("CROSSPATH_CACHE"), options.get("out")
    seed, inputs = options.get("seed", 0), options.get("inputs")
    if options.get("resume") and not out:
        raise CrosspathError("--resume needs a run to take up.", "Name its folder with --out.")
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise CrosspathError(f"--seed is {seed}.", "Give a whole number from 0 to 4294967295.")
    quantize = options.get("quantize")
    settings = Settings(
        paths=split_names(options.get("paths"), "--paths"),
        devices=_devices(split_names(options.get("device"), "--device")),
        dtype=_dtype(options.get("dtype"), autocast),
        autocast=autocast,
        params=dict(options.get("params") or {}),
        compile_options=dict(options.get("compile_options") or {}),
        threads=int(_positive(options, "threads") or machine.default_threads()),
        jobs=int(_positive(options, "jobs") or machine.usable_cores()),
        timeout=_positive(options, "timeout") or DEFAULT_TIMEOUT_S,
        tolerance=_positive(options, "tolerance"),
        memory_gb=_positive(options, "memory"),
        seed=seed,
        cache=Path(cache).absolute() if cache else None,
        warm_cache=options.get("warm_cache", False),
        out=Path(out) if out else None,
        progress=options.get("progress", True),
        quantize=None if quantize is None else one_of(QUANTISATIONS, quantize, "quantisation"),
        train=options.get("train", False),
        inputs=None if inputs is None else os.fspath(inputs),
        random_weights=options.get("random_weights", False),
        trust_remote_code=options.get("trust_remote_code", False),
        locate=options.get("locate", False),
        ranks=_ranks(options),
        shard=read_shard(options.get("shard")),
        resume=options.get("resume", False),
    )
    for name in (name for name, value in options.items() if value):
        settings.refuse_clash(f"--{name}")
    return settings


def _ranks(options: Options) -> int:
    ranks = options.get("ranks")
    if ranks is None:
        return 1
    if type(ranks) is not int or ranks < 1:
        raise CrosspathError(f"--ranks is {ranks!r}.", "Give a whole number, 1 or more.")
    return ranks


def split_names(given: Any, flag: str) -> tuple[str, ...]:
    if given is None:
        return ()
    listed = given if isinstance(given, list | tuple) else [given]
    names = tuple(name.strip() for item in listed for name in str(item).split(",") if name.strip())
    if not names:
        raise CrosspathError(
            f"{flag} is empty.", "Give names with commas between, or leave it out."
        )
    return names


def _devices(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"cpu|(cuda|xpu)(:\d+)?", name):
            close = suggest(name, ["cpu", "cuda"])
            raise CrosspathError(
                f"there is no device {name!r}.{close}", "The devices are cpu, cuda, cuda:N and xpu."
            )
    return tuple(dict.fromkeys(names)) or ("cuda" if machine.torch_has_gpu() else "cpu",)


def _dtype(given: Any, autocast: bool) -> str | None:
    if given is None:
        return "bfloat16" if autocast else None
    name = str(given).removeprefix("torch.")
    name = one_of(DTYPES, _SHORT_DTYPES.get(name, name), "dtype")
    if autocast and name not in ("bfloat16", "float16"):
        raise CrosspathError(
            f"--autocast does not go with {name}.", "Use it with --dtype bfloat16 or float16."
        )
    return name


def _positive(options: Mapping[str, Any], name: str) -> float | None:
    value = options.get(name)
    kinds = int if name in ("threads", "jobs") else int | float
    if value is not None and not (isinstance(value, kinds) and 0 < value < math.inf):
        raise CrosspathError(f"--{name} is {value!r}.", "Give a number above 0.")
    return value
