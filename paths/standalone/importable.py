"""For a file that `runpy` has run, which leaves no module behind."""

import sys
import types


def be_importable() -> None:
    """The Dynamo of torch 2.11 imports the module of each function that it inlines."""
    if getattr(sys.modules.get(__name__), "__dict__", None) is not globals():
        name = globals()["__name__"] = f"shipped_{id(globals()):x}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(globals())
