"""AOTInductor, whose entry points and schedule are private."""

import contextlib
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch.export import ExportedProgram
from torch.utils._pytree import treespec_loads

from crosspath.capture.inductor_wrapper import GraphAnnotations
from crosspath.capture.internals.inductor_annotations import Annotating, Original
from crosspath.capture.internals.inductor_schedule import Scheduled
from crosspath.capture.internals.patching import wrapped

_ONCE = """\
import os
from torch.utils import _pytree as pytree
# It holds the weights, and is for this torch and processor. Delete it after any change.
if not os.path.exists('model.pt2'):
{making}# What aoti_load_package comes to, without the seconds that importing the compiler takes.
loader = torch._C._aoti.AOTIModelPackageLoader('model.pt2', 'model', False, 1, {index})
structure = pytree.treespec_loads(loader.get_call_spec()[1])
def package(*args, **kwargs):
    given = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
    return pytree.tree_unflatten(loader.run(given), structure)
"""


def compile_package(program: ExportedProgram, file: Path, settings: dict[str, Any]) -> None:
    aoti_compile_and_package(program, package_path=str(file), inductor_configs=dict(settings))


def load_package(file: Path, device_index: int | None) -> Callable[..., Any]:
    return aoti_load_package(str(file), device_index=-1 if device_index is None else device_index)


def snippet(settings: dict[str, Any], device_index: int | None) -> str:
    """Lines that make `package` from `program`."""
    configs = f", inductor_configs={settings!r}" if settings else ""
    device = f", device_index={device_index}" if device_index else ""
    return (
        "from torch._inductor import aoti_compile_and_package, aoti_load_package\n"
        f"aoti_compile_and_package(program, package_path='model.pt2'{configs})\n"
        f"package = aoti_load_package('model.pt2'{device})\n"
    )


def snippet_once(exporting: str, device_index: int | None) -> str:
    """The same, but once there is a package they only load it, and import no compiler."""
    compiling = "".join(snippet({}, device_index).splitlines(keepends=True)[:-1])
    index = -1 if device_index is None else device_index
    return _ONCE.format(making=textwrap.indent(exporting + compiling, "    "), index=index)


class Recording(Annotating):
    """Keeps the notes on a C++ wrapper, which is compiled afresh each time and never read back."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: GraphAnnotations | None = None
        self.wrapper = ""
        # By kernel name.
        self.definitions: dict[str, str] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as own:  # undone if one of the other hooks has moved
            own.enter_context(wrapped(PythonWrapperCodegen, "define_kernel", self._on_definition))
            super().__enter__().enter_context(own.pop_all())
        return self

    def _on_graph(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def _on_codegen(self, original: Original, graph: Any) -> Any:
        generated = super()._on_codegen(original, graph)
        if not self._depth:
            self.notes, self.wrapper = self._notes(graph), generated[0].value
        return generated

    def _on_definition(
        self,
        original: Original,
        wrapper: Any,
        kernel_name: str,
        kernel_body: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self.definitions[kernel_name] = kernel_body
        return original(wrapper, kernel_name, kernel_body, *args, **kwargs)

    def _marked(
        self, found: Scheduled | None, steps: list[Any], wrapper: Any, write: Callable[[], Any]
    ) -> Any:
        if found is not None:
            self._kernel_of |= {step.get_name(): len(self._scheduled) for step in steps}
            self._scheduled.append(found)
        return write()


def load_checked_package(file: Path, device_index: int | None) -> Any:
    """Left alone, a package reads past the end of a tensor that is smaller than it expects."""
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
    return load_package(file, device_index)


def input_tree(package: Any) -> Any:
    """The structure of its `(args, kwargs)`."""
    return treespec_loads(package.loader.get_call_spec()[0])
