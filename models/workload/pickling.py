"""A pickle that people keep. It holds what the model's calls need, and no secret.

cloudpickle takes a class of the main script by value, with every global that any of its methods
names: the token and the data set that `__init__` used, too. Here a method that no call can reach
keeps its code, and loses those globals.
"""

import inspect
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn

from crosspath.base.frames import is_model_code, library_of, owner_of
from crosspath.base.secrets import learn_environment, redact
from crosspath.capture.internals.module_calls import uncompiled


@dataclass
class Contents:
    # Each name and string in the code that a call can reach.
    reached: set[str] = field(default_factory=set)
    # Whether that code can call a method by a name that it puts together.
    looks_up_names: bool = False
    # Each string that the pickle holds.
    strings: set[str] = field(default_factory=set)


@dataclass
class _Unreached:
    function: FunctionType


class _Pruning(cloudpickle.Pickler):
    contents: Contents

    def reducer_override(self, value: Any) -> Any:
        if (original := uncompiled(value)) is not value:
            return operator.getitem, ([original], 0)
        if isinstance(value, _Unreached):
            return self._without_data(value.function)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            members = reduced[2][0]
            for name, member in members.items():
                if not self._can_be_called(value, name):
                    members[name] = _marked_unreached(member)
        return reduced

    def _can_be_called(self, owner: type, name: str) -> bool:
        reached = self.contents.reached
        if name == "__init__" and issubclass(owner, nn.Module):
            # Unpickling does not run it. Only a call that makes another such module does.
            return any(each.__name__ in reached for each in (owner, *owner.__subclasses__()))
        is_hook = name.startswith("__") or any(hasattr(base, name) for base in owner.__bases__)
        return is_hook or name in reached or self.contents.looks_up_names

    def _without_data(self, function: FunctionType) -> Any:
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return operator.getitem, ([function], 0)
        attributes, state = reduced[2]
        attributes.pop("__wrapped__", None)
        named = state["__globals__"].items()
        state["__globals__"] = {k: v for k, v in named if isinstance(v, ModuleType)}
        if function.__closure__:
            cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
            state["__closure__"] = [c if name == "__class__" else CellType() for name, c in cells]
        return reduced


class _Survey(_Pruning):
    """Pickles to nowhere, and notes what it meets."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None))
        self.contents = contents
        self._seen: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is str:
            self.contents.strings.add(value)
        return 0 if isinstance(value, torch.TypedStorage | torch.UntypedStorage) else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType | type) and uncompiled(value) is value:
            if reduced is NotImplemented:
                self._follow_imported(value)
            elif isinstance(value, FunctionType):
                self._note(value.__code__)
        return reduced

    def _note(self, code: CodeType) -> set[str]:
        names = set(_names_in(code))
        self.contents.reached |= names
        if "getattr" in names and _is_users(code):
            self.contents.looks_up_names = True
        return names

    def _follow_imported(self, value: Any) -> None:
        """It is not in the pickle, but it can call the methods of what is."""
        if not isinstance(value, FunctionType | type) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, type):
            for base in value.__mro__:
                for member in list(vars(base).values()):
                    is_wrapped = isinstance(member, classmethod | staticmethod)
                    self._follow_imported(member.__func__ if is_wrapped else member)
            return
        self._follow_imported(getattr(value, "__wrapped__", None))
        if owner_of(value.__code__.co_filename) != "tooling":
            names = self._note(value.__code__)
            if _is_users(value.__code__):
                for name in names:
                    self._follow_imported(value.__globals__.get(name))


class KeptPickler(_Pruning):
    def __init__(self, file: Any, protocol: int | None = None) -> None:
        super().__init__(SimpleNamespace(write=self._write), protocol)
        self._file = file
        self.contents = Contents()
        # Strings to leave out, each with one of as many bytes to stand in for it.
        self.stand_ins: Mapping[str, str] = {}
        self._swaps: list[tuple[bytes, bytes]] = []

    def dump(self, value: Any) -> None:
        contents, known = self.contents, None
        while known != (now := (len(contents.reached), contents.looks_up_names)):
            known = now
            _Survey(contents).dump(value)
        learn_environment()
        masked = {text: redact(text, lambda s: "*" * len(_utf8(s))) for text in contents.strings}
        swaps = ((_utf8(old), _utf8(new)) for old, new in {**masked, **self.stand_ins}.items())
        self._swaps = sorted((s for s in swaps if s[0] != s[1]), key=lambda s: -len(s[0]))
        super().dump(value)

    def _write(self, data: Any) -> None:
        """A pickler never splits a string between two writes, and the lengths do not change."""
        if isinstance(data, bytes):
            for old, new in self._swaps:
                data = data.replace(old, new)
        self._file.write(data)


def _marked_unreached(member: Any) -> Any:
    if isinstance(member, FunctionType):
        code = getattr(inspect.unwrap(member), "__code__", member.__code__)
        return _Unreached(member) if is_model_code(code.co_filename) else member
    if type(member) in (classmethod, staticmethod):
        return type(member)(_marked_unreached(member.__func__))
    if type(member) is property:
        return property(*map(_marked_unreached, (member.fget, member.fset, member.fdel)))
    return member


def _is_users(code: CodeType) -> bool:
    return is_model_code(code.co_filename) and not library_of(code.co_filename)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from _names_among(code.co_consts)


def _names_among(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from _names_among(constant)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
