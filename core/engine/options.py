"""The options that commands share. Each is defined once, for Python and for the command line."""

import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError, one_of, suggest
from crosspath.base.secrets import learn_environment, learn_settings, redact_settings
from crosspath.engine.flags import Flag, count, literal, parse_assignments, positive, split_names
from crosspath.engine.model_specs import parse_specs, with_loading_options
from crosspath.records.case import Case, ModelSpec
from crosspath.records.path_info import PathInfo
from crosspath.runtime import machine

DTYPES = ("float32", "tf32", "bfloat16", "float16")
QUANTISATIONS = ("int8", "int4", "fp8")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_SHAPE_THE_WORKLOAD = (
    *("dtype", "autocast", "quantize", "train", "ranks"),
    *("inputs", "submodule", "random_weights", "trust_remote_code", "seed"),
)
_DO_NOT_GO_WITH = {
    "autocast": ("quantize",),
    "cold": ("cache",),
    "locate": ("ranks",),
    "stress": ("ranks",),
    "steps": ("ranks", "quantize"),
    "quantize": ("ranks",),
    "submodule": ("ranks",),
    "train": ("ranks", "quantize"),
}


def _devices(given: Any, flag: str) -> tuple[str, ...]:
    names = split_names(given, flag)
    for name in names:
        if not re.fullmatch(r"cpu|(cuda|xpu)(:\d+)?", name):
            close = suggest(name, ["cpu", "cuda"])
            raise CrosspathError(
                f"there is no device {name!r}.{close}", "The devices are cpu, cuda, cuda:N and xpu."
            )
    return tuple(dict.fromkeys(names))


def _dtype(given: Any, flag: str) -> str:
    name = str(given).removeprefix("torch.")
    return one_of(DTYPES, _SHORT_DTYPES.get(name, name), "dtype")


def _seed(given: Any, flag: str) -> int:
    if not isinstance(given, int) or not 0 <= given < 2**32:
        raise CrosspathError(f"{flag} is {given}.", "Give a whole number from 0 to 4294967295.")
    return given


def _shard(given: Any, flag: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(given))
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise CrosspathError(f"--shard is {given!r}.", "Write it as I/N, with I from 1 to N.")
    return int(parts[1]), int(parts[2])


def _option(default: Any, *flag: Any, **more: Any) -> Any:
    """A field of the settings, with the arguments of its `Flag`."""
    return field(default=default, metadata={"flag": Flag(*flag, **more)})


def _table(help: str, name: str) -> Any:
    flag = Flag(help, "KEY=VALUE", list[str], name, parse_assignments, lambda given, _: dict(given))
    return field(default_factory=dict, metadata={"flag": flag})


def _count(help: str) -> Any:
    return _option(1, help, "N", int, read=count)


def _amount(default: float | None, help: str, unit: str) -> Any:
    return _option(default, help, unit, float, read=positive)


def _folder(help: str) -> Any:
    return _option(None, help, "DIR", Path, read=lambda given, _: Path(given) if given else None)


_DEVICES = "cpu, cuda, cuda:N or xpu. Default: the GPU if there is one, but for check the CPU."
_INPUTS = "Take the inputs from a .safetensors or .npz file."
_STEPS = "Judge this many consecutive steps, on calls() in order. With --train, AdamW takes them."
_COMPILE_OPTIONS = "For torch.compile: mode, dynamic, fullgraph, or a Dynamo or Inductor setting."
_PATHS = (
    "From eager, inductor, inductor:cudagraphs, inductor:freezing, inductor:max-autotune, "
    "inductor:gemv, inductor:triton-only, inductor:aot, onnx, onnx:PROVIDER, xla, torch:BACKEND "
    "and file:PATH."
)


@dataclass(frozen=True)
class Settings:
    paths: tuple[str, ...] = _option((), _PATHS, "A,B", read=split_names)
    device: tuple[str, ...] = _option(("cpu",), _DEVICES, "A,B", read=_devices)
    dtype: str | None = _option(None, f"{', '.join(DTYPES)}; else as built.", "NAME", read=_dtype)
    autocast: bool = _option(False, "Keep float32 weights, and autocast to --dtype.")
    quantize: str | None = _option(None, "Quantize the linear layers: int8, int4 or fp8.", "NAME")
    train: bool = _option(False, "Training mode: each call is a forward and a backward pass.")
    ranks: int = _count("Split the model over this many processes or GPUs, by its plan.")
    params: dict[str, Any] = _table("A size, or an argument for build().", "--set")
    inputs: str | None = _option(None, _INPUTS, "FILE", read=lambda given, _: os.fspath(given))
    submodule: str | None = _option(None, "Take only this part, on its own inputs.", "NAME")
    random_weights: bool = _option(False, "Build a library's model without its weights.")
    trust_remote_code: bool = _option(False, "Let an hf: repository's own code run.")
    compile_options: dict[str, Any] = _table(_COMPILE_OPTIONS, "--compile-option")
    all_trials: bool = _option(False, "Leave no trial out to save time. --strict implies it.")
    stress: bool = _option(False, "Also try NaN, infinity, extreme values and bad indices.")
    steps: int | None = _option(None, _STEPS, "N", int, read=count)
    locate: bool = _option(
        False, "For a wrong or failed row, find its line, its culprit and a cure."
    )
    threads: int = _count("CPU threads for each path. Default: one a core.")
    jobs: int = _count("How many compile at once. Default: one a CPU.")
    seconds: float | None = _amount(None, "At most this long for timing each path.", "SECONDS")
    timeout: float = _amount(600.0, "The limit for each path. Default: 600.", "SECONDS")
    tolerance: float | None = _amount(None, "The error allowed on top of eager's own.", "ERROR")
    memory: float | None = _amount(None, "Run paths in turn if together they need more.", "GB")
    seed: int = _option(0, "Seeds the model's weights and inputs.", "N", int, read=_seed)
    cache: Path | None = _folder("Keep the model's compiled code here, and use it again.")
    cold: bool = _option(False, "Use no kept cache, not even of what belongs to the machine.")
    warm_cache: bool = _option(False, "Also time each compile again, on warm caches.")
    out: Path | None = _folder("Where to save the run. Most commands default to .crosspath/runs.")
    shard: tuple[int, int] | None = _option(None, "The Ith of every N models.", "I/N", read=_shard)
    resume: bool = _option(False, "Keep the models that the run in --out finished.")
    progress: bool = _option(True, "Show no progress.", name="--quiet -q", parse=lambda q, _: not q)
    # Progress counts from here, through every part of a command.
    started: float = field(default_factory=time.monotonic, compare=False)
    # Set by a command that reports no compile time.
    prefers_warm: bool = False

    @property
    def keeps_caches(self) -> bool:
        return bool(self.cache) or (self.prefers_warm and not self.cold)

    def workload_flags(self) -> list[str]:
        """The flags that would make the same workload, for a command that we suggest."""
        words = []
        params = redact_settings(self.params)
        for flag, values in (("--set", params), ("--compile-option", self.compile_options)):
            words += [word for key, value in values.items() for word in (flag, f"{key}={value}")]
        for name in _SHAPE_THE_WORKLOAD:
            value, flag = getattr(self, name), OPTIONS[name].spelled(name)
            if value != getattr(Settings, name):
                words += [flag] if value is True else [flag, str(value)]
        return words

    def specs(
        self, models: Any, root: Path | None = None, optional: Iterable[str] = ()
    ) -> list[ModelSpec]:
        """This shard's."""
        specs = self.applied_to(parse_specs(models, self.params, root, optional))
        index, shards = self.shard or (1, 1)
        if shards > len(specs):
            raise CrosspathError(
                f"--shard splits by model, and {len(specs)} cannot fill {shards} shards.",
                f"Use at most {len(specs)}.",
            )
        return specs[index - 1 :: shards]

    def applied_to(self, specs: Sequence[ModelSpec]) -> list[ModelSpec]:
        if any(spec.decoding for spec in specs):
            refuse(vars(self), ("train", "inputs", "submodule", "ranks"), "decoding")
        loading = (self.random_weights, self.trust_remote_code, self.inputs)
        loaded = with_loading_options(specs, *loading)
        return [replace(spec, train=self.train, submodule=self.submodule) for spec in loaded]

    def case(self, spec: ModelSpec, path: PathInfo, device: str) -> Case:
        shared = vars(self).keys() & Case.__annotations__.keys() - {"device"}
        return Case(spec, path, device, **{name: getattr(self, name) for name in shared})


OPTIONS: dict[str, Flag] = {f.name: f.metadata["flag"] for f in fields(Settings) if f.metadata}


@dataclass(frozen=True)
class OptionGroup:
    """Options that a command takes together, and that --help lists under one heading."""

    title: str
    names: tuple[str, ...]

    def plus(self, *names: str) -> "OptionGroup":
        """With those of its kind that only some commands have a use for."""
        return OptionGroup(self.title, (*self.names, *names))


MODEL = OptionGroup("Model", ("params", "seed", "random_weights", "trust_remote_code"))
DEVICE = OptionGroup("Device and precision", ("device", "threads", "dtype"))
PATHS = OptionGroup("Paths", ("paths", "tolerance"))
COMPILING = OptionGroup("Compiling", ("jobs", "timeout", "cache", "cold"))
TRIALS = OptionGroup("Fuzzing", ("all_trials", "stress"))
TIMING = OptionGroup("Timing", ("seconds",))
SAVING = OptionGroup("Saving", ("out", "progress"))


def read_options(options: Mapping[str, Any]) -> Settings:
    """From the Python functions' keyword arguments, with every check that needs no worker."""
    given: dict[str, Any] = {
        "device": ("cuda" if machine.torch_has_gpu() else "cpu",),
        "threads": machine.default_threads(),
        "jobs": machine.usable_cores(),
    }
    if seconds := os.environ.get("CROSSPATH_SECONDS"):
        given["seconds"] = positive(literal(seconds), "CROSSPATH_SECONDS")
    for name, value in options.items():
        if name not in OPTIONS:
            raise CrosspathError(f"there is no option {name!r}.{suggest(name, OPTIONS)}")
        if value is not None:
            given[name] = OPTIONS[name].read(value, OPTIONS[name].spelled(name))
    if not given.get("cold") and (cache := given.get("cache") or os.environ.get("CROSSPATH_CACHE")):
        given["cache"] = Path(cache).absolute()
    if given.get("autocast") and given.setdefault("dtype", "bfloat16") not in DTYPES[2:]:
        raise CrosspathError(
            f"--autocast does not go with {given['dtype']}.",
            "Use it with --dtype bfloat16 or float16.",
        )
    if "quantize" in given:
        one_of(QUANTISATIONS, given["quantize"], "quantisation")
    if given.get("resume") and not given.get("out"):
        raise CrosspathError("--resume needs a run to take up.", "Name its folder with --out.")
    for name in (name for name in _DO_NOT_GO_WITH if given.get(name)):
        refuse(options, _DO_NOT_GO_WITH[name], f"--{name}")
    learn_environment()
    learn_settings(given.get("params", {}))
    return Settings(**given)


def in_use(options: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Those of `names` that were given a value which asks for something."""
    given = (name for name in names if options.get(name))
    return [name for name in given if (name, options[name]) != ("ranks", 1)]


def refuse(options: Mapping[str, Any], names: Collection[str], other: str) -> None:
    """An option that would have no effect is never taken in silence."""
    for name in in_use(options, names):
        flag = OPTIONS[name].spelled(name)
        raise CrosspathError(f"{flag} does not go with {other}.", f"Leave {flag} out.")


def refuse_all_but(options: Mapping[str, Any], groups: Sequence[OptionGroup], other: str) -> None:
    taken = {name for group in groups for name in group.names}
    refuse(options, [name for name in OPTIONS if name not in taken], other)
