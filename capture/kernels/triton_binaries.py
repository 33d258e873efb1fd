"""What Triton made of a kernel: each stage down to the chip's instructions, and its resources."""

import json
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from crosspath.base.errors import describe
from crosspath.capture.internals import inductor_hooks
from crosspath.capture.kernel_builder import Binary, KernelBuilder, KernelTrace
from crosspath.records.chips import CHIPS
from crosspath.records.kernels import STAGES, Resources
from crosspath.runtime import machine

# Temporary paths would spoil a diff. Debug sections hold them too, spelled as bytes.
_GENERATED_FILE = re.compile(r'"[^"\n]*/inductor/[^"\n]*"|"c[a-z2-7]{51}\.py"|c[a-z2-7]{51}\.py')
_DEBUG_SECTION = re.compile(
    r"^\t\.section\s+\.debug_.*?(?=^\t\.section\s+[\".](?!debug_)|\Z)", re.M | re.S
)
_INSTALLED = re.compile(r"/[^\s\"]*-packages/")


def as_run(launcher: Any) -> Binary:
    from triton import knobs

    key, block_sizes = inductor_hooks.chosen_binary(launcher)
    return Binary(Path(knobs.cache.dir, key), block_sizes)


class Assemblies:
    """Reads kernels' binaries side by side, since most of the time goes to NVIDIA's programs."""

    def __init__(self, findings: KernelTrace, stages: bool) -> None:
        self._findings, self._stages = findings, stages
        self._pool = ThreadPoolExecutor(machine.usable_cores())
        self._by_source: dict[str, Future[tuple[Resources, dict[str, str]]]] = {}
        self._builders: list[KernelBuilder] = []

    def add(self, builder: KernelBuilder, binary: Callable[[], Binary]) -> None:
        self._builders.append(builder)
        if (source := builder.code["source"]) not in self._by_source:
            self._by_source[source] = self._pool.submit(lambda: _read(binary(), self._stages))

    def close(self) -> None:
        for builder in self._builders:
            try:
                builder.kernel.resources, texts = self._by_source[builder.code["source"]].result()
                builder.code = builder.code | texts
            except Exception as error:
                self._findings.notes.append(
                    f"no assembly for {builder.kernel.name}: {describe(error)}"
                )
        self._pool.shutdown()


def _read(binary: Binary, stages: bool) -> tuple[Resources, dict[str, str]]:
    files = {f.suffix[1:]: f for f in binary.folder.iterdir() if not f.name.startswith("__grp__")}
    about = json.loads(files["json"].read_text())
    if "cubin" in files:
        usage = _cuobjdump("-res-usage", files["cubin"])
        # A stack frame that the PTX itself declares, as `sin` has, is no spill.
        frames = map(
            int, re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", files["ptx"].read_text())
        )
        local = _number("STACK", usage) + _number("LOCAL", usage)
        registers = _number("REG", usage)
        spilled = max(0, local - sum(-(-n // 8) * 8 for n in frames))
    else:
        text = files["amdgcn"].read_text()
        registers, spilled = _number("vgpr_count", text), 4 * _number("vgpr_spill_count", text)
    arch = str(about["target"]["arch"])
    chip = CHIPS.get(arch) or CHIPS.get(f"sm_{arch}")
    shared = about["shared"]
    warps = about["num_warps"]
    occupancy = chip.occupancy(registers, shared, warps) if chip else None
    texts = {}
    if stages:
        for stage in STAGES[1:]:
            if stage == "sass" and "cubin" in files:
                texts[stage] = _instructions(_cuobjdump("-sass", files["cubin"]))
            elif stage in files:
                texts[stage] = _stable(files[stage].read_text())
    return Resources(registers, spilled, shared, warps, occupancy, binary.block_sizes), texts


def _number(key: str, text: str) -> int:
    return int(re.findall(rf"\b{key}:\s*(\d+)", text)[0])


def _cuobjdump(flag: str, cubin: Path) -> str:
    from triton import knobs

    # It looks for nvdisasm on the PATH, and Triton ships both in one folder.
    program = Path(knobs.nvidia.cuobjdump.path)
    environment = {"PATH": str(program.parent), "TMPDIR": str(cubin.parent)}
    return subprocess.check_output([program, flag, cubin], text=True, env=environment)


def _instructions(dump: str) -> str:
    """Without each instruction's encoding, which takes a second line."""
    lines = (re.sub(r"\s*/\* 0x\w+ \*/", "", line).strip() for line in dump.splitlines())
    return "".join(re.sub(r"\*/\s+", "*/  ", line) + "\n" for line in lines if line)


def _stable(text: str) -> str:
    named = _GENERATED_FILE.sub(lambda m: '"kernel.py"' if '"' in m[0] else "kernel.py", text)
    return _INSTALLED.sub("", _DEBUG_SECTION.sub("", named))
