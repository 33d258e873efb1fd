"""The other side of `--against`: where its workers run, and with which Python's packages."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.base.frames import our_folders
from crosspath.commands.run.checkout import Checkout
from crosspath.engine.path_registry import path_packages
from crosspath.records.case import ModelSpec, Revision
from crosspath.runtime.pool import search_path

_ASK_FOR_VERSIONS = (
    "import json, sys, cloudpickle, msgspec; from crosspath.runtime import machine; "
    "print(json.dumps(machine.versions(sys.argv[1:])))"
)


@dataclass(frozen=True)
class Installation:
    python: str
    search_path: tuple[str, ...]
    versions: dict[str, str]


def find_installation(python: str, scratch: Path) -> Installation:
    """It is lent this crosspath, so that both ends speak one protocol, and no other package."""
    if not (found := shutil.which(os.path.expanduser(python))):  # noqa: PTH111
        raise CrosspathError(
            f"there is no Python at {python}.", "Name an interpreter, such as ENV/bin/python."
        )
    (lent := scratch / "lent" / "crosspath").mkdir(parents=True)
    *parts, (_, core) = our_folders().items()
    links = {file.name: file for file in Path(core).iterdir() if file.name != "__pycache__"}
    for name, file in (links | {Path(name).name: Path(folder) for name, folder in parts}).items():
        (lent / name).symlink_to(file)
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    search = (str(lent.parent), *(str(Path(folder).absolute()) for folder in given))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
    python = str(Path(found).absolute())  # not resolved: the link is what names its environment
    command = [python, "-P", "-c", _ASK_FOR_VERSIONS, *path_packages()]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    versions = json.loads(done.stdout) if done.stdout.startswith('{"python"') else {}
    if "torch" not in versions:
        said = done.stderr.strip().rpartition("\n")[2] or "it has no torch"
        raise CrosspathError(
            f"{python} cannot run crosspath's workers: {said.rstrip('.')}.",
            "It needs Python 3.11 or later, and crosspath's dependencies. In crosspath's "
            f"folder, run: {shlex.quote(python)} -m pip install .",
        )
    return Installation(python, search, versions)


def revision_of(
    spec: ModelSpec, label: str, checkout: Checkout | None, installation: Installation | None
) -> Revision:
    search, folder = tuple(search_path()), Path.cwd()
    if installation:
        # A spec's own folders come before this process's search path.
        own = spec.import_path[: max(0, len(spec.import_path) - len(sys.path))]
        search, spec = installation.search_path, replace(spec, import_path=own)
    if checkout:
        # The root stands in for an editable install of a package that lies there.
        search = (*map(checkout.moved, search), str(checkout.copy))
        spec = _as_of(checkout, spec, label)
        folder = checkout.copy / Path.cwd().resolve().relative_to(checkout.root)
        folder.mkdir(parents=True, exist_ok=True)
    return Revision(
        label, installation.python if installation else sys.executable, folder, search, spec
    )


def _as_of(checkout: Checkout, spec: ModelSpec, label: str) -> ModelSpec:
    source = spec.source
    if Path(source).is_absolute() and (real := Path(source).resolve()).is_relative_to(
        checkout.root
    ):
        source = str(checkout.copy / real.relative_to(checkout.root))
        if not Path(source).exists():
            raise CrosspathError(
                f"{label}, there is no {real.relative_to(checkout.root)}.",
                "Name a commit that has it. A file that git does not track serves both sides.",
            )
    search = tuple(map(checkout.moved, spec.import_path))
    if spec.kind == "file":
        search = (str(Path(source).parent), *search[1:])
    return replace(spec, source=source, import_path=search)
