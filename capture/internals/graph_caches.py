"""Keeps Inductor's and AOTAutograd's cached graphs from outliving the code that made them.

Torch's key has a custom op by its name alone, and nothing of a user's decomposition, lowering or
tensor subclass. The folders are changed and not the keys, which exported cache artefacts keep.
"""

import contextlib
import functools
import hashlib
import sys
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.codecache import FxGraphCache
from torch._ops import OpOverload, OpOverloadPacket

from crosspath.base.files import stamp
from crosspath.base.frames import own_files
from crosspath.capture.internals.patching import TorchInternalsChanged, wrapped

_TORCHS_OWN = ("aten::", "prims::")
_stamp = functools.cache(stamp)


class GraphCaches(contextlib.ExitStack):
    """While open, graphs are kept by the user's files and the installed packages.

    From the first graph with a custom op on, they go to `scratch`: what such an op does can
    depend on anything.
    """

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch, self._has_custom_op = scratch, False
        self._version = ""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as hooks:
            for cache in (FxGraphCache, AOTAutogradCache):
                if "_get_tmp_dir" not in vars(cache):
                    raise TorchInternalsChanged(f"{cache.__name__}._get_tmp_dir")
                folder = functools.partial(self._folder, cache._get_tmp_dir)
                hooks.enter_context(mock.patch.object(cache, "_get_tmp_dir", staticmethod(folder)))
            hooks.enter_context(wrapped(OutputGraph, "_call_user_compiler", self._on_graph))
            self.push(hooks.pop_all())
        return self

    def _folder(self, original: Any) -> str:
        usual = Path(original())
        return str(self._scratch / usual.name if self._has_custom_op else usual / self._version)

    def _on_graph(self, original: Any, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        # Here, because tracing can import more of the user's files.
        versions = sorted(filter(None, map(_stamp, own_files()))), _installed()
        self._version = hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        graphs = (part.graph for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
        self._has_custom_op |= any(_is_custom_op(n.target) for g in graphs for n in g.nodes)
        return original(output, graph, *args, **kwargs)


def _is_custom_op(target: Any) -> bool:
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    is_op = isinstance(packet, OpOverloadPacket)
    return is_op and not packet._qualified_op_name.startswith(_TORCHS_OWN)


@functools.cache
def _installed() -> list[str]:
    """Each name has the package's version in it."""
    return sorted({found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")})
