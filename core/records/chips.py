"""The GPUs that kernels can be generated for, from their makers' data sheets."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    example: str
    multiprocessors: int
    shared_bytes: int
    cache_bytes: int
    warp_size: int = 32
    most_warps: int = 64
    # 32-bit registers of one multiprocessor.
    registers: int = 65536

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def generated_as(self) -> int:
        """The NVIDIA compute capability for which Inductor writes the source."""
        return 80 if self.is_amd else int(self.name.removeprefix("sm_"))

    def occupancy(self, registers: int, shared_bytes: int, warps: int) -> float:
        """Each of a multiprocessor's four parts has a quarter of the registers, in eights."""
        a_warp = 8 * math.ceil(max(registers, 1) / 8) * self.warp_size
        by_registers = 4 * (self.registers // 4 // a_warp) // warps
        reserved = 0 if self.is_amd else 1024
        by_shared = self.shared_bytes // max(shared_bytes + reserved, 1)
        blocks = min(by_registers, by_shared, self.most_warps // warps, 32)
        return blocks * warps / self.most_warps


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("sm_80", "A100", 108, 164 << 10, 40 << 20),
        Chip("sm_90", "H100", 132, 228 << 10, 50 << 20),
        Chip("sm_100", "B200", 148, 228 << 10, 126 << 20),
        Chip("gfx942", "MI300X", 304, 64 << 10, 4 << 20, 64, 32, 131072),
    )
}
