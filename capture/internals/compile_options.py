"""`--compile-option`: the user's own `torch.compile` settings, sorted by who reads them."""

import contextlib
import copy
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config

from crosspath.base.errors import CrosspathError, suggest

_KEYWORDS = ("dynamic", "fullgraph")
# Lines of a user's script, around `compiled`. Torch 2.11 records CUDA graphs only in the thread
# that imported their module, and any torch writes a replay's outputs over the last one's.
KEEPING_GRAPHED_OUTPUTS = """\
import copy
from torch._inductor import cudagraph_trees
from torch.utils._pytree import tree_map
graphs = dict(vars(cudagraph_trees.local))
def replayed(*args, **kwargs):
    vars(cudagraph_trees.local).update(graphs)
    torch.compiler.cudagraph_mark_step_begin()
    output = compiled(*args, **kwargs)
    return tree_map(lambda x: x.clone() if torch.is_tensor(x) else copy.deepcopy(x), output)
"""


class CompileOptions:
    """Later layers win. A key is one of `torch.compile`'s, or a setting of one of its stages."""

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self.keywords: dict[str, Any] = {}
        self.dynamo: dict[str, Any] = {}
        self.autograd: dict[str, Any] = {}
        self.inductor: dict[str, Any] = {}
        for layer in layers:
            for key, value in layer.items():
                self._add(key, value)

    @property
    def uses_cudagraphs(self) -> bool:
        return bool(self.inductor.get("triton.cudagraphs"))

    @property
    def arguments(self) -> dict[str, Any]:
        """For `torch.compile` with Inductor."""
        return self.keywords | ({"options": self.inductor} if self.inductor else {})

    @property
    def of_the_process(self) -> dict[str, dict[str, Any]]:
        """What `torch.compile` reads from a config and not from its call, by torch's package."""
        frozen = {key: value for key, value in self.inductor.items() if key == "freezing"}
        found = {"dynamo": self.dynamo, "functorch": self.autograd, "inductor": frozen}
        return {package: settings for package, settings in found.items() if settings}

    def applied_as_source(self) -> tuple[str, list[str]]:
        """What `applied` does, for a user's script: lines that come first, and what to enter."""
        patches = self.of_the_process
        lines = (
            f"from torch._{name} import config as {name}_config\n"
            f"{name}_settings = {name}_config.patch({settings!r})\n"
            for name, settings in patches.items()
        )
        return "".join(lines), [f"{name}_settings" for name in patches]

    def compile(self, function: Callable[..., Any], backend: Any = "inductor") -> Any:
        options = self.inductor if backend == "inductor" else None
        return torch.compile(function, backend=backend, options=options or None, **self.keywords)

    def as_source(self, backend: str | None, model: str = "model") -> tuple[list[str], str]:
        """Python for the same: statements that come first, and the call of torch.compile."""
        first = []
        for name, settings in self.of_the_process.items():
            first.append(f"import torch._{name}.config")
            first += [f"torch._{name}.config.{key} = {value!r}" for key, value in settings.items()]
        given = {"backend": backend, "options": self.inductor or None}
        keywords = {key: value for key, value in given.items() if value} | self.keywords
        arguments = "".join(f", {key}={value!r}" for key, value in keywords.items())
        return first, f"torch.compile({model}{arguments})"

    def applied(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for name, settings in self.of_the_process.items():
            stack.enter_context(importlib.import_module(f"torch._{name}.config").patch(settings))
        return stack

    def _add(self, key: str, value: Any) -> None:
        if key in _KEYWORDS:
            self.keywords[key] = _like(True, key, value)
            return
        dynamo_keys = torch._dynamo.config.get_config_copy()
        if key in dynamo_keys:
            self.dynamo[key] = _like(dynamo_keys[key], key, value)
            return
        from torch._inductor import config, list_mode_options

        inductor_keys = config.get_config_copy()
        autograd_keys = torch._functorch.config.get_config_copy()
        if key == "mode":
            modes = list_mode_options()
            if not isinstance(value, str) or value not in modes:
                raise CrosspathError(
                    f"torch.compile has no mode {value!r}.{suggest(str(value), modes)}",
                    f"The modes are: {', '.join(modes)}.",
                )
            self.inductor.update(modes[value])
        elif key in inductor_keys:
            self.inductor[key] = _like(inductor_keys[key], key, value)
        elif key in autograd_keys:
            self.autograd[key] = _like(autograd_keys[key], key, value)
        else:
            close = suggest(key, ["mode", *_KEYWORDS, *dynamo_keys, *autograd_keys, *inductor_keys])
            raise CrosspathError(
                f"there is no compile option {key!r}.{close}",
                "Use mode, dynamic, fullgraph, or a setting of Dynamo, AOTAutograd or Inductor.",
            )


def known_to_matter(
    options: CompileOptions, trains: bool, autocasts: bool, is_half: bool, on_gpu: bool
) -> dict[str, Any]:
    """Settings that can change such a model's results, less those that are in force already."""
    from torch._inductor import config

    wanted: dict[str, Any] = {}
    if trains and autocasts:
        wanted["backward_pass_autocast"] = "off"
    if trains:
        wanted["activation_memory_budget"] = 1.0
    if autocasts or is_half:
        wanted["emulate_precision_casts"] = True
    now = config.get_config_copy() | torch._functorch.config.get_config_copy()
    if on_gpu:  # only Triton's kernels read these
        wanted |= {key: True for key in now if key.startswith("eager_numerics.")}
    now |= options.inductor | options.autograd
    return {key: value for key, value in wanted.items() if now.get(key, value) != value}


@contextlib.contextmanager
def dynamo_set_by(statements: Sequence[str]) -> Iterator[None]:
    """Runs the very statements that a report advises, and then takes them back."""
    config = torch._dynamo.config
    names = {name for text in statements for name in re.findall(r"_dynamo\.config\.(\w+)", text)}
    with config.patch({name: copy.copy(getattr(config, name)) for name in names}):
        for statement in statements:
            exec(statement, {"torch": torch})
        yield


def _like(default: Any, key: str, value: Any) -> Any:
    if isinstance(default, bool) and value in (0, 1):
        return bool(value)
    if value is None or not isinstance(default, bool | int | float):
        return value
    if isinstance(default, bool) or not isinstance(value, int | float):
        wanted = "true or false" if isinstance(default, bool) else "a number"
        raise CrosspathError(f"the compile option {key} is {value!r}.", f"Give {wanted}.")
    return value
