"""A long list of models: splitting it over machines, and taking it up after an interruption."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from crosspath.errors import CrosspathError
from crosspath.records import Run
from crosspath.store import RUN_FILE, load

# In a run's environment: the models whose rows are all measured.
FINISHED = "finished"
# These do not change what a row means.
_FREE_TO_CHANGE = ("jobs", "timeout", "memory_gb")
Item = TypeVar("Item")


def read_shard(given: object) -> tuple[int, int] | None:
    if given is None:
        return None
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(given))
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise CrosspathError(f"--shard is {given!r}.", "Write it as I/N, with I from 1 to N.")
    return int(parts[1]), int(parts[2])


def share_of(models: Sequence[Item], shard: tuple[int, int] | None) -> list[Item]:
    index, count = shard or (1, 1)
    if count > len(models):
        raise CrosspathError(
            f"--shard splits by model, and {len(models)} cannot fill {count} shards.",
            f"Use at most {len(models)}.",
        )
    return list(models[index - 1 :: count])


def take_up(run: Run, folder: Path | None, models: Sequence[str]) -> None:
    """Gives a new run the rows of the models that the run in `folder` finished."""
    if folder is None or not (folder / RUN_FILE).exists():
        return
    earlier = load(folder)
    before, now = (_conditions(each) for each in (earlier, run))
    if differing := [key for key in now if before.get(key) != now[key]]:
        raise CrosspathError(
            f"the run in {folder} cannot be resumed: it has another {differing[0]}.",
            "Repeat its command on the same kind of machine, or leave --resume out.",
        )
    finished = [name for name in earlier.environment.get(FINISHED, ()) if name in models]
    run.environment[FINISHED] = finished
    run.results = [row for row in earlier.results if row.model in finished]


def _conditions(run: Run) -> dict[str, object]:
    environment = run.environment
    hardware, settings = environment.get("hardware", {}), environment.get("settings", {})
    return {
        "command": run.command,
        "set of package versions": environment.get("versions"),
        "processor": [hardware.get("cpu"), *(gpu["name"] for gpu in hardware.get("gpus", ()))],
        "seed": environment.get("seed"),
        "sweep": environment.get("sweep"),
    } | {f"value of {key}": value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
