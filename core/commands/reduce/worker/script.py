"""Writes a reduced program as a script that needs neither crosspath nor the model's code."""

import base64
import io

import torch
from torch import Tensor

from crosspath.commands.reduce.worker.program import OpProgram
from crosspath.paths.contract import Repro, Target, Workload

DIFFERENT = "They differ."
_MOST_LITERALS = 400
_SCRIPT = '''"""{title} This exits with 1 for as long as that holds."""
{imports}

{model}
def compiled(*inputs):
{compiled}

def outcome(function):
{values}
    try:
        with torch.set_grad_enabled(model.training):
            results = {results}
    except Exception as error:
        return f"raises {{error!r}}"
    return [*results{more}]

model = Model().{mode}
expected, actual = outcome(model), outcome(compiled)
print(*(f"{{name}} {{version(name)}}" for name in {packages}), sep=", ")
print("expected:", expected, "actual:", actual, sep="\\n")
try:
    if not (isinstance(expected, str) and isinstance(actual, str)):
        torch.testing.assert_close(actual, expected, rtol=0, atol={atol:.1e}, equal_nan=True)
except (AssertionError, TypeError):
    print("{different}")
    sys.exit(1)
'''


def write_script(
    program: OpProgram,
    workload: Workload,
    repro: Repro,
    uses_torch_export: bool,
    target: Target,
    title: str,
    atol: float,
    shares_memory: bool,
) -> str:
    changed = [program.arguments[index] for index in workload.effects.inputs]
    imports = [
        "import sys",
        "from importlib.metadata import version",
        *repro.imports,
        "import torch",
        *precision_lines(target),
    ]
    results, arguments = f"function({', '.join(program.arguments)})", ", ".join(program.arguments)
    more = "" if uses_torch_export else "".join(f", {name}" for name in changed)
    if shares_memory:
        shares = (
            f"r.untyped_storage() is t.untyped_storage() for r in results for t in [{arguments}]"
        )
        more += f", [{shares}]"
    values = _values(program)
    if workload.train:
        sources = ", ".join(
            name
            for name, t in zip(program.arguments, workload.inputs.tensors(), strict=True)
            if t.requires_grad
        )
        values.append(f"sources = [t.requires_grad_() for t in [{sources}]]")
        more += ", *torch.autograd.grad(sum(r.sin().sum() for r in results), sources)"
    model = program.source(changed if uses_torch_export else ())
    if target.autocast:
        model = model.replace(
            "    def ",
            f'    @torch.autocast("{target.device.type}", torch.{target.dtype})\n    def ',
            1,
        )
    return _SCRIPT.format(
        title=title.replace("\\", "/").replace('"', "'"),
        imports="\n".join(imports),
        model=model,
        compiled="\n".join(f"    {line}" for line in repro.lines),
        values="\n".join(f"    {line}" for line in values),
        results=results,
        more=more,
        mode="train()" if workload.train else "eval()",
        packages=["torch", *repro.packages],
        atol=atol,
        different=DIFFERENT,
    )


def precision_lines(target: Target) -> list[str]:
    if not (target.on_gpu and target.dtype in ("float32", "tf32")):
        return []
    allowed = target.dtype == "tf32"
    return [f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {allowed}"]


def _values(program: OpProgram) -> list[str]:
    values = program.values
    names = [f"model.{name}" if name in program.constants else name for name in values]
    storages = {value.untyped_storage().data_ptr() for value in values.values()}
    are_plain = len(storages) == len(values) and all(v.is_contiguous() for v in values.values())
    if are_plain and sum(value.numel() for value in values.values()) <= _MOST_LITERALS:
        return [
            f"{name} = {_literal(value)}"
            for name, value in zip(names, values.values(), strict=True)
        ]
    torch.save(list(values.values()), saved := io.BytesIO())
    return [
        "import base64, io  # the values are many, or their layout in memory matters",
        f"saved = base64.b64decode({base64.b64encode(saved.getvalue())!r})",
        f"[{', '.join(names)}] = torch.load(io.BytesIO(saved), weights_only=True)",
    ]


def _literal(value: Tensor) -> str:
    """The shortest decimals that give these very values."""
    numbers = value.tolist()
    if value.is_floating_point():
        rounded = value.double().round(decimals=2)
        numbers = rounded.tolist() if rounded.to(value.dtype).equal(value) else numbers
    text = repr(numbers).replace("inf", "torch.inf").replace("nan", "torch.nan")
    device = "" if value.device.type == "cpu" else f', device="{value.device}"'
    dtype = (
        ""
        if value.dtype in (torch.float32, torch.int64, torch.bool) and value.numel()
        else f", dtype={value.dtype}"
    )
    return f"torch.tensor({text}{dtype}{device})" + (
        "" if value.numel() else f".view({list(value.shape)})"
    )
