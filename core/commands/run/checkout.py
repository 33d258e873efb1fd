"""For `--against`: another commit's files in a folder of ours, with copies of the untracked ones.

Git's index, refs and working tree are only read. Nothing in the copy leads back to a file there
that could be written, because the old code runs in it.
"""

import contextlib
import fcntl
import filecmp
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.base.text import plural

_SUBMODULE = "160000"
_NOT_COPIED = (".git", ".crosspath", "__pycache__")
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
# Linux's FICLONE: a copy that shares its blocks, where the file system can do that.
_CLONE = 0x40049409
_SMALLEST_LINKED_BYTES = 10**6


@dataclass(frozen=True)
class Checkout:
    root: Path
    copy: Path
    commit: str
    # By name from the root: what git holds now, and what differs between the two sides.
    tracked: frozenset[str]
    changed: frozenset[str]
    submodules: tuple[str, ...]

    def moved(self, path: str) -> str:
        real = Path(path).resolve()
        if not real.is_relative_to(self.root):
            return path
        inside = (folder for folder in (real, *real.parents) if self.root in folder.parents)
        if any(map(_is_environment, inside)):  # it is no part of the commit
            return path
        return str(self.copy / real.relative_to(self.root))

    def is_alike(self, name: str) -> bool:
        return _are_equal(self.root / name, self.copy / name)


@dataclass
class _Git:
    ref: str
    timeout: float
    root: Path

    def __call__(
        self,
        *words: str,
        problem: str = "git could not copy {ref}: {said}",
        index: Path | None = None,
        names: Sequence[str] = (),
    ) -> str:
        try:
            done = subprocess.run(
                ["git", *words],
                cwd=self.root,
                env=os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {}),
                input=b"".join(os.fsencode(name) + b"\0" for name in names),
                capture_output=True,
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired:
            raise CrosspathError(
                f"git did not copy {self.ref!r} in {self.timeout:g} s.",
                "Fetch that commit's large files first, or raise --timeout.",
            ) from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise CrosspathError(
                problem.format(ref=repr(self.ref), said=said.rstrip(".")) + ".",
                "Run it inside the model's repository, and name a commit, branch or tag.",
            )
        return os.fsdecode(done.stdout).removesuffix("\n")

    def listed(self, command: str, *words: str, index: Path | None = None) -> list[str]:
        return self(command, "-z", *words, index=index).split("\0")[:-1]


def check_out(ref: str, scratch: Path, timeout: float, say: Callable[[str], None]) -> Checkout:
    if not shutil.which("git"):
        raise CrosspathError("--against needs git, which was not found.", "Install it.")
    git, copy, index = _Git(ref, timeout, Path.cwd()), scratch.resolve() / "tree", scratch / "index"
    top = git("rev-parse", "--show-toplevel", problem="--against needs git: {said}")
    root = git.root = Path(top)
    wanted = ("--verify", "--end-of-options", f"{ref}^{{commit}}")
    commit = git("rev-parse", *wanted, problem="there is no commit {ref}")
    git("read-tree", "--no-sparse-checkout", commit, index=index)
    staged = (line.split("\t", 1) for line in git.listed("ls-files", "--stage", index=index))
    modes = {name: about.split()[0] for about, name in staged}
    submodules = [name for name, mode in modes.items() if mode == _SUBMODULE]
    # "H" marks a file that git compares with the working tree, and "S" one that it skips.
    tags = {line[2:]: line[0] for line in git.listed("ls-files", "-v")}
    touched = set(git.listed("diff-index", "--name-only", "--ignore-submodules=untracked", commit))
    left_out = _outside_the_sparse_checkout(root, tags, list(modes))
    files = [name for name in modes.keys() - left_out if modes[name] != _SUBMODULE]
    # A file that is the same on both sides needs no filter, such as LFS, run on it again.
    alike = [name for name in files if tags.get(name) == "H" and name not in touched]
    differing = sorted(set(files).difference(alike))
    copy.mkdir()
    say(f"checking out what differs at {ref}: {plural(len(differing), 'file')}")
    git("checkout-index", "-z", "--stdin", f"--prefix={copy}/", index=index, names=differing)
    # Weights, data and scripts that git does not hold are the same on both sides.
    others = [*alike, *submodules, *git.listed("ls-files", "--others", "--directory")]
    _copy_files([f for name in others for f in _files_in(root / name, copy)], root, copy, say)
    for link in (copy / name for name in differing if (copy / name).is_symlink()):
        target = link.readlink()
        link.unlink()
        _link(root / link.relative_to(copy), target, root, copy)
    doubtful = (touched | set(differing)) - left_out
    changed = {n for n in doubtful if n in submodules or not _are_equal(root / n, copy / n)}
    return Checkout(root, copy, commit, frozenset(tags), frozenset(changed), tuple(submodules))


def _outside_the_sparse_checkout(root: Path, tags: dict[str, str], names: list[str]) -> set[str]:
    """Also the files that only the other commit has in those folders."""
    skipped = {n for n, tag in tags.items() if tag in "Ss" and not os.path.lexists(root / n)}
    above = {folder for name in skipped for folder in Path(name).parents}
    absent = {folder for folder in above if not (root / folder).exists()}
    return skipped | {name for name in names if absent and absent.intersection(Path(name).parents)}


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _MARKS_AN_ENVIRONMENT)


def _files_in(path: Path, copy: Path) -> Iterator[Path]:
    """With links and folders, but not sockets and the like."""
    if path.name in _NOT_COPIED or path == copy.parent:  # TMPDIR can lie in the tree
        return
    with contextlib.suppress(PermissionError):  # the model could not read it either
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not _is_environment(path):
            yield path
            for inner in path.iterdir():
                yield from _files_in(inner, copy)


def _copy_files(files: list[Path], root: Path, copy: Path, say: Callable[[str], None]) -> None:
    size = sum(file.lstat().st_size for file in files if not _can_be_linked(file))
    say(f"copying what both sides have: {size / 1e6:.0f} MB")
    for file in files:
        there = copy / file.relative_to(root)
        # The other commit may have a file or a link where this tree has a folder.
        in_the_way = (p for p in there.parents if copy in p.parents and os.path.lexists(p))
        if os.path.lexists(there) or any(p.is_symlink() or p.is_file() for p in in_the_way):
            continue
        try:
            there.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink():
                _link(file, file.readlink(), root, copy)
            elif file.is_dir():
                there.mkdir()
            elif _can_be_linked(file):
                there.symlink_to(file)
            else:
                _copy_file(file, there)
        except (FileNotFoundError, PermissionError):  # an editor's, gone by now, or another user's
            continue
        except OSError as error:
            raise CrosspathError(
                f"the {size / 1e6:.0f} MB of files that both sides need could not be copied: "
                f"{error.strerror}.",
                "Point TMPDIR at a folder with room, or move large data out of the repository "
                "and link to it.",
            ) from error


def _can_be_linked(file: Path) -> bool:
    return file.lstat().st_size >= _SMALLEST_LINKED_BYTES and not os.access(file, os.W_OK)


def _copy_file(file: Path, there: Path) -> None:
    try:
        with file.open("rb") as source, there.open("wb") as sink:
            fcntl.ioctl(sink, _CLONE, source.fileno())
    except OSError:
        shutil.copyfile(file, there)
    shutil.copystat(file, there)


def _link(link: Path, target: Path, root: Path, copy: Path) -> None:
    """Makes the copy of a link. One that leads into the working tree leads into the copy."""
    named = Path(os.path.normpath(link.parent / target))
    end = named if named.is_relative_to(root) else Path(os.path.realpath(named))
    end = copy / end.relative_to(root) if end.is_relative_to(root) else end
    (copy / link.relative_to(root)).symlink_to(end)


def _are_equal(ours: Path, theirs: Path) -> bool:
    return ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)
