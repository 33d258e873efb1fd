"""The other side of `--against`: a copy of another commit, and another Python's packages."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from crosspath.base.cases import Origin, Recipe
from crosspath.base.errors import CrosspathError
from crosspath.base.frames import our_folders
from crosspath.runtime.pool import search_path

_ASK_FOR_VERSIONS = (
    "import json, cloudpickle, msgspec; from crosspath.runtime import machine; "
    "print(json.dumps(machine.versions()))"
)


@dataclass(frozen=True)
class Checkout:
    """A commit's files in a folder of ours. Git's index, refs and working tree are only read."""

    root: Path
    copy: Path
    commit: str
    tracked: frozenset[Path]
    submodules: tuple[str, ...]

    def moved(self, path: str) -> str:
        real = Path(path).resolve()
        if not real.is_relative_to(self.root):
            return path
        there = self.copy / real.relative_to(self.root)
        # An environment inside the working tree is not part of the commit.
        return path if there.resolve() == real else str(there)


@dataclass(frozen=True)
class Installation:
    python: str
    search_path: tuple[str, ...]
    versions: dict[str, str]


def check_out(ref: str, scratch: Path) -> Checkout:
    root, copy = Path.cwd(), scratch / "tree"

    def git(*words: str, problem: str = "git could not copy {ref}: {said}", **more: str) -> str:
        done = subprocess.run(
            ["git", *words], cwd=root, env=os.environ | more, capture_output=True, check=False
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise CrosspathError(
                problem.format(ref=repr(ref), said=said.rstrip(".")) + ".",
                "Run it inside the model's repository, and name a commit, branch or tag.",
            )
        return os.fsdecode(done.stdout).removesuffix("\n")

    def listed(*flags: str, **more: str) -> list[str]:
        return git("ls-files", "-z", *flags, **more).split("\0")[:-1]

    if not shutil.which("git"):
        raise CrosspathError("--against needs git, which was not found.", "Install it.")
    root = Path(git("rev-parse", "--show-toplevel", problem="--against needs git: {said}"))
    wanted = ("--verify", "--end-of-options", f"{ref}^{{commit}}")
    commit = git("rev-parse", *wanted, problem="there is no commit {ref}")
    index = str(scratch / "index")
    copy.mkdir()
    git("read-tree", "--no-sparse-checkout", commit, GIT_INDEX_FILE=index)
    git("checkout-index", "--all", f"--prefix={copy}/", GIT_INDEX_FILE=index)
    staged = [line.split("\t", 1) for line in listed("--stage", GIT_INDEX_FILE=index)]
    submodules = [name for about, name in staged if about.startswith("160000")]
    for name in submodules:
        (copy / name).rmdir()
    # Weights, data and scripts that git does not hold are the same on both sides.
    for name in (*submodules, *listed("--others", "--directory")):
        if not os.path.lexists(copy / name.rstrip("/")) and "__pycache__" not in name:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copy if name.endswith(".py") else os.symlink)(root / name, copy / name)
    tracked = frozenset(root / name for name in listed())
    return Checkout(root, copy.resolve(), commit, tracked, tuple(submodules))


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
    command = [python, "-P", "-c", _ASK_FOR_VERSIONS]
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


def origin_of(
    recipe: Recipe, label: str, checkout: Checkout | None, installation: Installation | None
) -> Origin:
    search, folder = tuple(search_path()), Path.cwd()
    if installation:
        # A recipe's own folders come before this process's search path.
        own = recipe.import_path[: max(0, len(recipe.import_path) - len(sys.path))]
        search, recipe = installation.search_path, replace(recipe, import_path=own)
    if checkout:
        # The root stands in for an editable install of a package that lies there.
        search = (*map(checkout.moved, search), str(checkout.copy))
        recipe = _as_of(checkout, recipe, label)
        folder = checkout.copy / Path.cwd().resolve().relative_to(checkout.root)
        folder.mkdir(parents=True, exist_ok=True)
    return Origin(
        label, installation.python if installation else sys.executable, folder, search, recipe
    )


def _as_of(checkout: Checkout, recipe: Recipe, label: str) -> Recipe:
    source = recipe.source
    if Path(source).is_absolute() and (real := Path(source).resolve()).is_relative_to(
        checkout.root
    ):
        source = str(checkout.copy / real.relative_to(checkout.root))
        if not Path(source).exists():
            raise CrosspathError(
                f"{label}, there is no {real.relative_to(checkout.root)}.",
                "Name a commit that has it. A file that git does not track serves both sides.",
            )
    search = tuple(map(checkout.moved, recipe.import_path))
    if recipe.kind == "file":
        search = (str(Path(source).parent), *search[1:])
    return replace(recipe, source=source, import_path=search)


def refuse_working_files(origin: Origin, checkout: Checkout, sources: list[str]) -> None:
    """`sources` are the user's files that went into the model, as its builder names them."""
    for name in sources:
        if (file := (origin.folder / name).resolve()) in checkout.tracked:
            raise CrosspathError(
                f"the model still imports {file.relative_to(checkout.root)} from the working "
                "tree, so the two sides would be the same code.",
                "Put that package's parent folder on PYTHONPATH, and add no absolute path to "
                "sys.path.",
            )
