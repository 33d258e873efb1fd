"""Changes to a model, such as of its precision, made by running the lines that `tune` prints."""

import re
import textwrap

import torch
from torch import Tensor, nn

from crosspath.paths import standalone
from crosspath.paths.contract import Outcome, Target
from crosspath.records.case import ModelTransforms

_HALF = ("float16", "bfloat16")
_CAST = """\
def cast(values, dtype):
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )
"""
_CAST_INPUTS = """\
model.to(torch.{low})
model.register_forward_pre_hook(lambda _, *given: cast(given, torch.{low}), with_kwargs=True)
"""
_CAST_OUTPUTS = "model.register_forward_hook(lambda _, args, output: cast(output, torch.{dtype}))\n"
_AUTOCAST = "model.forward = torch.autocast({device!r}, torch.{low})(model.forward)\n"
_LOWER_ALL_BUT = """\
keep_in_float32 = {kept}
def lower(part, prefix=''):
    is_a_list = type(part).forward is torch.nn.Module.forward
    if is_a_list or any(f'{{name}}.'.startswith(prefix) for name in keep_in_float32):
        for name, child in part.named_children():
            lower(child, f'{{prefix}}{{name}}.')
    elif list(part.parameters()):
{lowering}lower(model)
"""
_CHECKPOINT = """\
from functools import partial
from torch.utils.checkpoint import checkpoint
for part in map(model.get_submodule, {names}):
    part.forward = partial(checkpoint, part.forward, use_reentrant=False)
"""
_QUANTISE = "from crosspath.models.workload.quantised import prepare_all, quantise\n"


def transform_lines(transforms: ModelTransforms, device: torch.device, dtype: str) -> str:
    """`dtype` is the model's own, which its inputs and outputs keep."""
    low, text = transforms.precision, ""
    if low in _HALF:
        template = (_AUTOCAST if transforms.autocast else _CAST_INPUTS) + _CAST_OUTPUTS
        text = template.format(low=low, device=device.type, dtype=dtype.replace("tf32", "float32"))
        if transforms.kept:
            lowering = textwrap.indent(text.replace("model.", "part."), " " * 8)
            text = _LOWER_ALL_BUT.format(kept=_listed(transforms.kept), lowering=lowering)
        text = _CAST + text
    elif low and low != "tf32":
        text = f"{_QUANTISE}quantise(model, {low!r})\nprepare_all(model)\n"
    if transforms.channels_last:
        text += "model.to(memory_format=torch.channels_last)\n"
    if transforms.joined:
        groups = "".join(f"    {list(names)!r},\n" for names in transforms.joined)
        text += (
            f"{standalone.helper('joining')}for names in [\n{groups}]:\n    join(model, names)\n"
        )
    if transforms.checkpointed:
        text += _CHECKPOINT.format(names=_listed(transforms.checkpointed))
    return text


def _listed(names: tuple[str, ...]) -> str:
    lines = textwrap.wrap(
        ", ".join(map(repr, names)), 92, break_long_words=False, break_on_hyphens=False
    )
    if len(lines) == 1 or any(re.search(r"\s", name) for name in names):
        return repr(list(names))
    return "[\n" + textwrap.indent("\n".join(lines), "    ") + ",\n]"


def apply_transforms(
    module: nn.Module, transforms: ModelTransforms, device: torch.device, dtype: str
) -> None:
    if transforms.precision == "tf32":  # a snippet sets these for each call
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
    exec(transform_lines(transforms, device, dtype), {"torch": torch, "model": module})


def autocast_line(target: Target) -> str:
    """For `--autocast`, which a worker enters around each call."""
    return _AUTOCAST.format(device=target.device.type, low=target.dtype) if target.autocast else ""


def with_state_upcast(outcome: Outcome, eager: Outcome) -> Outcome:
    """A model in a half type keeps its state in that type, which is not a fault."""

    def upcast(name: str, value: Tensor | str | None) -> Tensor | str | None:
        like = eager.get(name)
        if not (
            name.startswith("self.") and isinstance(value, Tensor) and isinstance(like, Tensor)
        ):
            return value
        return value.to(like.dtype) if value.is_floating_point() else value

    return {name: upcast(name, value) for name, value in outcome.items()}
