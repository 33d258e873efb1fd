"""`--extract`: each generated kernel as a file that runs by itself, and can be edited."""

import base64
import keyword
import re
import textwrap
import zlib
from collections.abc import Sequence
from pathlib import Path

from crosspath.base.errors import CrosspathError
from crosspath.base.files import write_new
from crosspath.base.notices import notice
from crosspath.base.secrets import redact
from crosspath.base.text import printable
from crosspath.engine.jobs import note
from crosspath.records.kernels import Argument, Kernel
from crosspath.records.measurements import RunResult
from crosspath.reports.kernel_format import computes, short_name

_HEADING = """\
# {name}, of the {direction} pass: {ops}
# From {lines}
#
# Run this file to launch the kernel, check it against Inductor's own and time it. Edit anything
# above the line of dashes, but keep the parameters of `launch`. To judge it in the whole model:
#     crosspath run MODEL --replace-kernels THIS_FOLDER
REPLACES = {digest!r}

"""
_CPP = """\
import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache

SOURCE = r'''
{source}'''
kernel = CppPythonBindingsCodeCache.load_pybinding({types}, SOURCE)
DEVICE = "cpu"
"""
_TRITON = """\
import os
import torch
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
if DEVICE == "cpu":  # the interpreter has no libdevice, but Triton's own has most of it
    libdevice = tl.math


def cdiv(count, block):  # Triton's own takes microseconds
    return (count + block - 1) // block


{source}"""
_CHECK = """
# ------------------------------------------------------------------------------------------------
# Each argument: a number, or a tensor's dtype, shape and strides.
ARGUMENTS = {{
{arguments}}}
WRITTEN = {written}
# All that is above the dashes, as it was extracted.
ORIGINAL = (
{original})


def made_up(seed):
    \"\"\"Floats of both signs, or at an odd seed only positive ones. Every index is 0.\"\"\"
    noise, made = torch.Generator().manual_seed(seed), {{}}
    for name, form in ARGUMENTS.items():
        if isinstance(form, int):
            made[name] = form
            continue
        dtype, shape, strides = form
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        values = torch.randn(max(count, 0), generator=noise)
        values = values.abs() + 0.1 if seed % 2 else values
        values = values if dtype.is_floating_point else (values > 0.5) & (dtype == torch.bool)
        made[name] = values.to(DEVICE, dtype).as_strided(shape, strides)
    return made


def error_against(original, seed):
    \"\"\"The largest of the tensors' relative errors, in multiples of what its dtype allows.\"\"\"
    ours, theirs, worst = made_up(seed), made_up(seed), 0.0
    launch(*ours.values())
    original.launch(*theirs.values())
    for name, tensor in ours.items():
        if torch.is_tensor(tensor):
            got, right = (x.double().nan_to_num(0.5, 2, -2) for x in (tensor, theirs[name]))
            is_half = tensor.is_floating_point() and tensor.element_size() < 4
            allowed = torch.finfo(tensor.dtype).eps if is_half else 1e-5
            gap = float((got - right).norm() / right.norm().clamp(min=1e-30))
            worst = max(worst, gap / allowed)
            if gap > allowed:
                print(f"WRONG: {{name}} is off by {{gap:.1e}}, where {{allowed:.1e}} is allowed")
    return worst


def microseconds(function):
    from torch.utils.benchmark import Timer

    given = list(made_up(1).values())
    if DEVICE == "cuda":  # replayed, or a short kernel would be timed by its launch from Python
        from triton.testing import do_bench_cudagraph

        return 1e3 * do_bench_cudagraph(lambda: function(*given), return_mode="median")
    names = {{"function": function, "given": given}}
    timer = Timer("function(*given)", globals=names, num_threads=torch.get_num_threads())
    return 1e6 * timer.blocked_autorange(min_run_time=0.3).median


if __name__ == "__main__":
    import base64, importlib, pathlib, sys, tempfile, zlib

    with tempfile.TemporaryDirectory() as folder:
        text = zlib.decompress(base64.b64decode(ORIGINAL))
        pathlib.Path(folder, "as_extracted.py").write_bytes(text)
        sys.path.insert(0, folder)
        original = importlib.import_module("as_extracted")
        is_interpreted = DEVICE == "cpu" and "triton" in globals()
        try:
            original.launch(*made_up(0).values())
        except Exception as error:
            if not is_interpreted:
                raise
            print(f"There is no GPU, and Triton's interpreter cannot run this kernel: {{error}}")
            sys.exit(2)
        if any(error_against(original, seed) > 1 for seed in (0, 1)):
            sys.exit(1)
        print(f"ok: it writes what Inductor's own kernel does, to {{', '.join(WRITTEN)}}")
        if is_interpreted:
            print("not timed: there is no GPU, so it ran in Triton's interpreter")
        else:
            ours, theirs = microseconds(launch), microseconds(original.launch)
            print(f"{{ours:.1f}} µs a launch; as it was extracted, {{theirs:.1f}} µs")
"""
_GRIDS = {"Grid1D": "x", "Grid2D": "xy", "Grid3D": "xyz"}
_TAKEN = ("kernel", "launch", "torch", "triton", "tl", "grid")


def refuse_as_a_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CrosspathError(f"{folder} is a file.", "Give --extract a folder.")


def extract(rows: Sequence[RunResult], folder: Path) -> None:
    """Several rows get a sub-folder each. Nothing is written unless all can be."""
    rows = [row for row in rows if any(kernel.digest for kernel in row.listing.kernels or ())]
    if not rows:
        raise CrosspathError(
            "there is no kernel to extract: only those that `inductor` generates can be.",
            "`crosspath kernels MODEL` lists them, or says why there are none.",
        )
    files: dict[Path, str] = {}
    for number, row in enumerate(rows, 1):
        label = re.sub(r"\W+", "_", f"{number}_{Path(row.model).stem}_{row.device}_{row.path}")
        own = _files_of(row)
        files |= {folder / (label if rows[1:] else "") / name: own[name] for name in own}
        row.listing.extracted = list(own)
        note(row, notice("extracted", count=len(own), folder=str(folder)))
    for file, text in files.items():
        if file.is_symlink() or (file.exists() and file.read_bytes() != text.encode()):
            raise CrosspathError(
                f"{file} exists, and is not what would be written there.",
                "Nothing was written. Give --extract a new folder.",
            )
    for file, text in files.items():
        write_new(file, text)


def _files_of(row: RunResult) -> dict[str, str]:
    files, left_out = dict[str, str](), list[int]()
    distinct = {k.digest: k for k in reversed(row.listing.kernels or []) if k.digest}
    for kernel in sorted(distinct.values(), key=lambda kernel: kernel.number):
        text = _file(kernel, row.listing.files[kernel.files["source"]])
        name = re.sub(r"\W+", "_", f"kernel_{kernel.number}_{short_name(kernel.name)}")
        if text:
            files[f"{name}.py"] = redact(text)
        else:
            left_out.append(kernel.number)
    if left_out:
        note(row, notice("not-extracted", numbers=", ".join(map(str, left_out))))
    return files


def _file(kernel: Kernel, source: str) -> str | None:
    signature = re.search(r"(?:void\s+kernel|\ndef \w+)\((.*?)\)", source, re.DOTALL)
    if not (signature and kernel.arguments):
        return None
    declared = [part.strip() for part in signature[1].split(",")][: len(kernel.arguments)]
    own = [re.findall(r"\w+", part.partition(":")[0])[-1] for part in declared]
    names = _names(kernel.arguments, own)
    if kernel.language == "cpp":
        types = [part.removesuffix(name).strip() for part, name in zip(declared, own, strict=True)]
        code, call = _CPP.format(source=source, types=types), f"kernel({', '.join(names)})"
    elif triton := _triton(kernel, source, names):
        code, call = triton
    else:
        return None
    parameters = "".join(
        f"    {name},  # {inside}: {each.dtype}{each.shape}\n" if each.dtype else f"    {name},\n"
        for name, inside, each in zip(names, own, kernel.arguments, strict=True)
    )
    heading = _HEADING.format(
        name=printable(kernel.name),
        direction="backward" if kernel.backward else "forward",
        ops=printable(computes(kernel)) or "a copy",
        lines=printable(", ".join(kernel.lines)) or "no line of the model's own",
        digest=kernel.digest,
    )
    editable = f"{heading}{code}\n\ndef launch(\n{parameters}):\n    {call}\n\n"
    packed = base64.b64encode(zlib.compress(editable.encode())).decode()
    return editable + _CHECK.format(
        arguments="".join(
            f"    {name!r}: {_form(each)},\n"
            for name, each in zip(names, kernel.arguments, strict=True)
        ),
        written=[name for name, inside in zip(names, own, strict=True) if "out_ptr" in inside],
        original="".join(f"    {line!r}\n" for line in textwrap.wrap(packed, 92)),
    )


def _triton(kernel: Kernel, source: str, names: list[str]) -> tuple[str, str] | None:
    """Plain Triton, with the block sizes that Inductor chose. None for a grid of another kind."""
    kind = re.search(r"'grid_type': '(\w+)'", source)
    if not (kind and kind[1] in _GRIDS and kernel.resources):
        return None
    blocks, counts = kernel.resources.block_sizes, []
    for axis in _GRIDS[kind[1]]:
        block = blocks.get(f"{axis.upper()}BLOCK")
        counts.append(f"cdiv({axis}numel, {block})" if block else f"{axis}numel")
    body = source[source.find("@triton.jit") :].replace(f"def {kernel.name}(", "def kernel(")
    taken = body.partition("def kernel(")[2].partition(")")[0]
    settings = [f"{key}={size}" for key, size in blocks.items() if key in taken]
    given = ", ".join([*names, *settings, f"num_warps={kernel.resources.warps}"])
    return _TRITON.format(source=body), f"grid = ({', '.join(counts)},)\n    kernel[grid]({given})"


def _names(arguments: Sequence[Argument], inside: Sequence[str]) -> list[str]:
    names: list[str] = []
    for each, own in zip(arguments, inside, strict=True):
        name = re.sub(r"\W|^(?=\d)", "_", each.name, flags=re.ASCII) if each.dtype else own
        stem, count = name, 1
        while name in (*names, *_TAKEN) or keyword.iskeyword(name):
            count += 1
            name = f"{stem}_{count}"
        names.append(name)
    return names


def _form(argument: Argument) -> str:
    if argument.dtype is None:
        return str(argument.value)
    return f"(torch.{argument.dtype}, {argument.shape}, {argument.stride})"
