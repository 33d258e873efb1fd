"""Copied to where a watched command's Pythons import it as `sitecustomize`.

It notes the process, and then waits for the program itself to import torch. That Python need not
have crosspath installed, and may be an old one, so this uses little of the language.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import sys
import time
from typing import Any

HERE = os.path.dirname(__file__)  # noqa: PTH120
# An empty file. Removing it needs no room on the disk, and no descriptor.
NOTHING_LOST = "nothing-lost"


def write(event: dict) -> None:
    """Straight to the disk, so that a kill loses nothing. A failure must not stop the program."""
    try:
        with open(f"{HERE}/{os.getpid()}.jsonl", "a", encoding="utf-8") as log:  # noqa: PTH123
            if not log.tell():
                log.write(json.dumps({"process": _process()}) + "\n")
            log.write(json.dumps(event) + "\n")
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(f"{HERE}/{NOTHING_LOST}")  # noqa: PTH108


def _process() -> dict:
    rank = os.environ.get("RANK", "")
    return {
        "pid": os.getpid(),
        "started": time.time(),
        "python": sys.executable,
        "has_torch": "torch" in sys.modules or importlib.util.find_spec("torch") is not None,
        "rank": int(rank) if rank.isdecimal() else None,
    }


class Finder:
    """Finds crosspath where the command that watches has it, and tells when a module has loaded."""

    def __init__(self, plan: dict) -> None:
        self.plan, self.finding = plan, False
        self.agent: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name in self.plan["packages"]:
            file = self.plan["packages"][name] + "/__init__.py"
            return importlib.util.spec_from_file_location(name, file)
        if name not in self.plan["follow"] or self.finding:
            return None
        self.finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: object) -> None:
                vars(spec.loader).pop("exec_module", None)
                run(module)  # type: ignore[arg-type]
                self.loaded(name)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def loaded(self, name: str) -> None:
        try:
            if self.agent is None:
                module, kind = self.plan["kind"].split(":")
                self.agent = getattr(importlib.import_module(module), kind)(
                    write, **self.plan["agent"]
                )
            self.agent.follow(name)
        except Exception as error:
            old = " (crosspath needs Python 3.11)" if sys.version_info[:2] < (3, 11) else ""
            write({"failure": f"{type(error).__name__}: {error}{old}"})


class LastResort:
    """Lends a package that the program's own environment lacks."""

    def __init__(self, folders: dict) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self.folders:
            return None
        return importlib.util.spec_from_file_location(name, self.folders[name] + "/__init__.py")


def start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    # A process that outlives the command can start after this folder is removed.
    with contextlib.suppress(OSError), open(HERE + "/plan.json", "rb") as file:  # noqa: PTH123
        _install(json.load(file))
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _install(plan: dict) -> None:
    write({})
    finder = Finder(plan)
    sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    sys.meta_path.append(LastResort(plan["lent"]))  # type: ignore[arg-type]
    for name in plan["follow"]:
        if name in sys.modules:  # by a .pth file
            finder.loaded(name)


if __name__ == "sitecustomize":
    start()
