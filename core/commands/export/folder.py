"""The folder that `export` fills: only over our own files, and never half done."""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosspath.base.errors import CrosspathError
from crosspath.base.files import digest, read_json
from crosspath.base.notices import notice
from crosspath.base.secrets import redact
from crosspath.commands.export.records import Export
from crosspath.engine.jobs import Job, note
from crosspath.records.case import ModelSpec
from crosspath.records.run import Run
from crosspath.runtime.protocol import Failure
from crosspath.runtime.requests import Compile

MANIFEST = "manifest.json"
MADE_BY = "crosspath"
_STAGING = re.compile(r"\.crosspath-[0-9a-f]{8}\.partial")
_MOST_MEGABYTES = 64

MANIFEST_FORMAT = 1
_FROM_THE_ROW = ("model", "params", "path", "device", "dtype", "fingerprint", "status", "reference")


def refuse_other_files(folder: Path, out: Path | None = None) -> list[Path]:
    """Returns the files of an earlier export, as it wrote them, if that is all there is."""
    if out and out.resolve().is_relative_to(folder.resolve()):
        raise CrosspathError(
            f"the run would be saved in {out}, among the exported files.",
            "Give --to and --out folders of their own.",
        )
    try:
        held = _files_in(folder) if folder.exists() or folder.is_symlink() else []
    except OSError as error:
        why = "it is a file" if folder.is_file() else error.strerror
        raise CrosspathError(
            f"{folder} cannot be exported to: {why}.", "Give --to a folder."
        ) from error
    written = _written_earlier(folder / MANIFEST)
    for file in held:
        name = file.relative_to(folder).as_posix()
        is_ours = name == MANIFEST or digest(str(file)) == written.get(name, "")
        if not (written and is_ours) or file.is_symlink():
            how = "has been edited" if name in written else "is not from an earlier export"
            raise CrosspathError(
                f"{folder} holds {name}, which {how}.",
                "Nothing was written. Give --to a new or empty folder.",
            )
    return held


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill. What `publish` has not moved out of it is removed."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    staging = folder.absolute() / f".crosspath-{secrets.token_hex(4)}.partial"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise CrosspathError(
            f"{folder} cannot be exported to: {error.strerror}.", "Give --to a writable folder."
        ) from error
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for path in created:
            with contextlib.suppress(OSError):  # it is not empty
                path.rmdir()


def publish(staging: Path) -> list[str]:
    """No loader runs without its manifest, which is therefore the first out and the last in."""
    folder, manifest = staging.parent, staging / MANIFEST
    files = {f.relative_to(staging).as_posix(): f for f in _files_in(staging) if f != manifest}
    hashes = {name: digest(str(file)) for name, file in files.items()}
    about = json.loads(manifest.read_bytes()) | {"files": hashes}
    manifest.write_text(redact(json.dumps(about, indent=1)) + "\n", encoding="utf-8")
    for file in sorted(refuse_other_files(folder), key=lambda file: file != folder / MANIFEST):
        file.unlink()
        if file.parent != folder and not _files_in(file.parent, 0):
            shutil.rmtree(file.parent)
    for name, file in (*files.items(), (MANIFEST, manifest)):
        (folder / name).parent.mkdir(exist_ok=True)
        file.rename(folder / name)
    return [*files, MANIFEST]


def _files_in(folder: Path, depth: int = 1) -> list[Path]:
    """A program's parts have a folder each. One that is empty, or deeper, counts as a file."""
    found = []
    for entry in sorted(folder.iterdir()):
        if entry.name != "__pycache__" and not _STAGING.fullmatch(entry.name):
            is_folder = depth and entry.is_dir() and not entry.is_symlink()
            found += (_files_in(entry, depth - 1) if is_folder else []) or [entry]
    return found


def manifest_start(run: Run) -> dict[str, Any]:
    about: dict[str, Any] = {"format": MANIFEST_FORMAT, "made_by": MADE_BY}
    return about | {key: run.environment[key] for key in ("started", "versions", "hardware")}


def _written_earlier(manifest: Path) -> dict[str, str]:
    with contextlib.suppress(CrosspathError, ValueError):
        about = read_json(manifest, _MOST_MEGABYTES)
        if isinstance(about, dict) and about.get("made_by") == MADE_BY:
            return files if isinstance(files := about.get("files"), dict) else {}
    return {}


def for_export(spec: ModelSpec) -> ModelSpec:
    """A decode step that is only timed has a prompt in its cache. One that ships has none."""
    if spec.decoding is None:
        return spec
    return replace(spec, decoding=replace(spec.decoding, for_export=True))


def export_to(job: Job[Any], folder: Path) -> list[str]:
    """Returns the names of the files. Raises Failure, and then writes none."""
    try:
        return _export_to(job, folder, is_narrow=False)
    except Failure as failure:
        # Compiled code checks no sizes, so one that nobody named can end its process or its GPU.
        if (failure.status, failure.stage) != ("crashed", "run") or not job.case.dynamic_dims:
            raise
        narrowed = notice("export-narrowed", reason=failure.reason)
    files = _export_to(job, folder, is_narrow=True)
    note(job.row, narrowed)
    return files


def _export_to(job: Job[Any], folder: Path, is_narrow: bool) -> list[str]:
    if job.worker is None:  # a trial or a probe has ended it
        job.start(keep_caches=True)
        job.ask(Compile(job.artifacts))
    row, about = job.row, manifest_start(job.session.run)
    about |= {
        key: getattr(row, key) for key in (*_FROM_THE_ROW, "error", "latency_ms", "back_to_back_ms")
    }
    job.show("writing its files, and checking them in a fresh process")
    with staged(folder) as staging:
        try:
            note(row, *job.ask(Export(staging, job.calls, about, is_narrow)))
        except BaseException:
            job.close()  # so that it writes no more while the folder is removed
            raise
        files = publish(staging)
    row.folder = str(folder)
    job.show("exported", done=True)
    return files
