"""Writes a reduced program as a script that needs neither crosspath nor the model's code."""

import base64
import io

import torch
from torch import Tensor

from crosspath.capture.internals.compile_options import CompileOptions
from crosspath.commands.reduce.worker.program import OpProgram
from crosspath.paths.contract import Target, Workload
from crosspath.paths.export import flatten
from crosspath.paths.stages import as_jax_function
from crosspath.records.path_info import PathInfo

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
    path: PathInfo,
    target: Target,
    title: str,
    atol: float,
    opset: int,
    shares_memory: bool,
) -> str | None:
    """None for a path that only crosspath can call."""
    changed = [program.arguments[index] for index in workload.effects.inputs]
    imports, packages = (
        ["import sys", "from importlib.metadata import version", "import torch"],
        ["torch"],
    )
    if path.takes_compile_options:
        compiled = _torch_compile(path, target)
    elif path.compiler == "onnx":
        imports[0] = 'import os, sys\nos.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")'
        imports[-1], packages = (
            "import onnxruntime, onnxscript, torch",
            ["torch", "onnxscript", "onnxruntime"],
        )
        compiled = [
            f"onnx = torch.onnx.export(model, inputs, opset_version={opset}, verbose=False)",
            "return onnx(*inputs)",
        ]
    elif path.compiler == "xla" and not workload.train:
        imports[-1], packages = "import base64, jax, torch", ["torch", "jax"]
        compiled = _stablehlo(workload, target)
    else:
        return None
    results, arguments = f"function({', '.join(program.arguments)})", ", ".join(program.arguments)
    more = "" if path.exports else "".join(f", {name}" for name in changed)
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
    model = program.source(changed if path.exports else ())
    if target.autocast:
        model = model.replace(
            "    def ",
            f'    @torch.autocast("{target.device.type}", torch.{target.dtype})\n    def ',
            1,
        )
    if target.on_gpu and target.dtype in ("float32", "tf32"):
        allowed = target.dtype == "tf32"
        imports.append(
            f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {allowed}"
        )
    return _SCRIPT.format(
        title=title.replace("\\", "/").replace('"', "'"),
        imports="\n".join(imports),
        model=model,
        compiled="\n".join(f"    {line}" for line in compiled),
        values="\n".join(f"    {line}" for line in values),
        results=results,
        more=more,
        mode="train()" if workload.train else "eval()",
        packages=packages,
        atol=atol,
        different=DIFFERENT,
    )


def _torch_compile(path: PathInfo, target: Target) -> list[str]:
    if path.compiler == "inductor":
        from crosspath.paths.inductor.path import options_of

        first, call = options_of(target).as_source(None)
    else:
        first, call = CompileOptions(target.compile_options).as_source(target.variant)
    return [*first, f"return {call}(*inputs)"]


def _stablehlo(workload: Workload, target: Target) -> list[str]:
    import jax

    from crosspath.paths.xla.arrays import to_jax
    from crosspath.paths.xla.path import find_device

    device = find_device(target.device)
    function = as_jax_function(flatten.export(workload, workload.inputs, target)[0], device)
    module = jax.export.export(jax.jit(function))(
        *(to_jax(t, device) for t in workload.inputs.tensors())
    )
    return [
        "# The model as StableHLO, frozen as crosspath lowered it.",
        f"module = base64.b64decode({base64.b64encode(module.serialize())!r})",
        'jax.config.update("jax_enable_x64", True)',
        "function = jax.export.deserialize(bytearray(module)).call",
        "arrays = function(*map(jax.dlpack.from_dlpack, inputs))",
        "return [torch.from_dlpack(array) for array in arrays]",
    ]


def _values(program: OpProgram) -> list[str]:
    values = program.values
    names = ["model." * (name in program.constants) + name for name in values]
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
