"""`[tool.crosspath]` in the nearest pyproject.toml."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from crosspath.base.errors import CrosspathError, suggest
from crosspath.base.files import read_toml

BASELINE_NAME = "crosspath-baseline.json"
MOST_MEGABYTES = 1


class ProjectSettings(msgspec.Struct, rename="kebab"):
    models: list[str] = []
    baseline: str = BASELINE_NAME
    gates: list[str] = []
    device: str = "cpu"
    dtype: str | None = None
    autocast: bool = False
    train: bool = False
    params: dict[str, Any] = msgspec.field(default_factory=dict, name="set")
    compile_options: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    jobs: int | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Config:
    # Where the table's paths start from: the pyproject.toml's folder, or else the working one.
    root: Path
    table: ProjectSettings

    @property
    def baseline(self) -> Path:
        return self.root / self.table.baseline

    def beneath(self, given: Any) -> Any:
        """The options given, with the table's for what they leave out."""
        table, options = self.table, dict(given)
        for name in ("device", "dtype", "autocast", "train", "jobs", "timeout"):
            if options.get(name) is None or options[name] is False:
                options[name] = getattr(table, name)
        for name in ("params", "compile_options"):
            options[name] = {**getattr(table, name), **(given.get(name) or {})}
        return options


def find_config(start: Path) -> Config:
    for folder in (start, *start.parents):
        if (file := folder / "pyproject.toml").is_file():
            return Config(folder, _read_table(file))
        if (folder / ".git").exists():
            break
    return Config(start, ProjectSettings())


def _read_table(file: Path) -> ProjectSettings:
    try:
        tools = read_toml(file, MOST_MEGABYTES).get("tool", {})
    except ValueError as error:
        raise CrosspathError(f"{file} is not valid TOML: {error}.") from error
    table = tools.get("crosspath", {}) if isinstance(tools, dict) else {}
    try:
        keys = ProjectSettings.__struct_encode_fields__
        if isinstance(table, dict):
            for key in table:
                if key not in keys:
                    raise CrosspathError(
                        f"{file}: [tool.crosspath] has no key {key!r}.{suggest(key, keys)}",
                        f"The keys are: {', '.join(keys)}.",
                    )
        return msgspec.convert(table, ProjectSettings)
    except msgspec.ValidationError as error:
        raise CrosspathError(f"{file}: in [tool.crosspath], {error}.") from error
