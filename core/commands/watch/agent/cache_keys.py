"""Why a graph missed a cache: its key against the one that it had in the last watched run."""

import contextlib
import gzip
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from crosspath.base.errors import first_line
from crosspath.base.secrets import redact
from crosspath.capture.internals.compile_phases import Lookup
from crosspath.commands.watch.records import CacheLookup

# By name: the part's hash, and its text.
KeyParts = dict[str, list[str]]
_COMPONENT = re.compile(r"\[(\w+)\] (.+?): (.*)", re.DOTALL)
_SETTING = re.compile(r"(\w+?)_config\w*\[(.+)\]")
_INPUT = re.compile(r"example_inputs\[(\d+)\]")
_TENSOR_FIELD = re.compile(r"(\w+)=((?:[^,()]|\([^()]*\))*)")
_FOLDER, _WHOLE = "the cache's folder", "the key"
_IN_WORDS = {"torch_version": "torch's build", "system_info": "the machine or Triton"}
_MOST_NAMED = 3


class CacheKeys:
    """A graph is known by its function, and by how many of that function's came before it."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._seen = folder, Counter[tuple[object, ...]]()

    def explain(self, lookup: Lookup, *graph: object) -> CacheLookup:
        self._seen[lookup.cache, *graph] += 1
        if lookup.state == "bypass":
            return CacheLookup(lookup.cache, "bypass", first_line(lookup.bypass_reason or ""))
        now = _parts_of(lookup)
        before = self._swap(repr((lookup.cache, graph, self._seen[lookup.cache, *graph])), now)
        if lookup.state == "hit":
            return CacheLookup(lookup.cache, "hit")
        return CacheLookup(lookup.cache, "miss", _why_it_missed(before, now))

    def _swap(self, graph: str, now: KeyParts) -> KeyParts | None:
        """Keeps this key, and gives the one that was kept."""
        if self._folder is None:
            return None
        file, before = (
            Path(self._folder, hashlib.sha256(ascii(graph).encode()).hexdigest()[:16]),
            None,
        )
        with contextlib.suppress(OSError, ValueError, EOFError):
            before = json.loads(gzip.decompress(file.read_bytes()))
        with contextlib.suppress(OSError):  # the next run then has nothing to compare with
            partial = file.with_suffix(f".{os.getpid()}")
            partial.write_bytes(gzip.compress(json.dumps(now).encode(), 1))
            partial.replace(file)
        return before


def _parts_of(lookup: Lookup) -> KeyParts:
    found = filter(None, map(_COMPONENT.match, lookup.components))
    parts = {each[2]: [each[1], redact(each[3])] for each in found}
    folder = redact(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    return parts | {_FOLDER: [folder, folder], _WHOLE: [lookup.key or "", ""]}


def _why_it_missed(before: KeyParts | None, now: KeyParts) -> str:
    if before is None:
        return "no earlier watched run of this program had this graph"
    # By their hashes, since an object's text can hold its address.
    names = [n for n in before | now if before.get(n, [""])[0] != now.get(n, [""])[0]]
    if _WHOLE not in names:
        names = [name for name in names if name == _FOLDER]
    if not names:
        return "its key is as in the last watched run, but torch found no entry for it"
    if names == [_WHOLE]:
        return "its key differs, in no part that torch lists"
    names = [name for name in names if name != _WHOLE]
    said = [_in_words(n, *(side.get(n, ["", "unset"])[1] for side in (before, now))) for n in names]
    more = [f"{len(said) - _MOST_NAMED} more parts differ"] if said[_MOST_NAMED:] else []
    return "; ".join([*said[:_MOST_NAMED], *more])


def _in_words(name: str, old: str, new: str) -> str:
    if name == "gm":
        for was, now in itertools.zip_longest(_statements(old), _statements(new)):
            if was != now:
                return f"the graph has `{now or 'no more'}` where it had `{was or 'no more'}`"
        return "a constant or an attribute of the graph differs"
    if position := _INPUT.fullmatch(name):
        was_in, now_in = (dict(_TENSOR_FIELD.findall(text)) for text in (old, new))
        key = next((key for key in now_in if was_in.get(key) != now_in[key]), None)
        name = f"input {position[1]}'s {key}" if key else f"input {position[1]}"
        old, new = (was_in.get(key, old), now_in[key]) if key else (old, new)
    elif setting := _SETTING.fullmatch(name):
        name = f"{setting[1]}'s setting {setting[2]}"
    if name in _IN_WORDS or old == new:
        return f"{_IN_WORDS.get(name, name)} differs"
    return f"{name} is {first_line(new)}, and was {first_line(old)}"


def _statements(graph: str) -> Iterator[str]:
    """Without the `;  x = None` by which a graph frees its values."""
    return (first_line(line.partition(";  ")[0]) for line in graph.splitlines() if line.strip())
