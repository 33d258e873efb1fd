"""From a verified job to a folder of files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.base.cases import Recipe
from crosspath.engine.jobs import Job, note
from crosspath.runtime.requests.shipping import Ship
from crosspath.storage import export_folder

MANIFEST_FORMAT = 1
_FROM_THE_ROW = ("model", "params", "path", "device", "dtype", "fingerprint", "status", "reference")


def to_ship(recipe: Recipe) -> Recipe:
    """A decode step that is only timed has a prompt in its cache. One that ships has none."""
    if recipe.decoding is None:
        return recipe
    return replace(recipe, decoding=replace(recipe.decoding, for_export=True))


def ship(job: Job[Any], folder: Path) -> list[str]:
    """Returns the names of the files. Raises Failure, and then writes none."""
    row, environment = job.row, job.session.run.environment
    about = {"format": MANIFEST_FORMAT, "made_by": export_folder.MADE_BY}
    about |= {key: environment[key] for key in ("started", "versions", "hardware")}
    about |= {
        key: getattr(row, key) for key in (*_FROM_THE_ROW, "error", "latency_ms", "back_to_back_ms")
    }
    job.show("writing its files, and checking them in a fresh process")
    with export_folder.staged(folder) as staging:
        try:
            note(row, *job.ask(Ship(job.plan, staging, job.calls, about)))
        except BaseException:
            job.close()  # so that it writes no more while the folder is removed
            raise
        files = export_folder.publish(staging)
    row.folder = str(folder)
    job.show("exported", done=True)
    return files
