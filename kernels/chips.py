"""The chips that the kernels are tiled for and measured against."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str  # in `--soc`, tuning tables and reports
    cube_cores: int  # each has two vector cores
    vector_buffer: int  # bytes of UB
    accumulator_buffer: int  # bytes of L0C
    cycles_per_us: int
    bytes_per_us: float  # to and from global memory
    ops_per_us_8bit: float  # the cube cores' peaks
    ops_per_us_16bit: float
    notify_ids: int  # what the runtime has for all captured graphs together
    streams: int
    variant_bytes: int  # that PyPTO takes for each compiled variant, outside torch and for good
    has_fp8: bool

    def __str__(self) -> str:
        return self.name

    def with_cores(self, cube_cores: int) -> "Chip":
        """Another model of this chip. A 910B3 has 20 cube cores, and some 950s have 32."""
        share = cube_cores / self.cube_cores
        peaks = self.ops_per_us_8bit * share, self.ops_per_us_16bit * share
        return self._replace(cube_cores=cube_cores, ops_per_us_8bit=peaks[0], ops_per_us_16bit=peaks[1])

    @property
    def is_950(self) -> bool:
        return self.name == "950"


# The 910B1 and the 950PR.
ASCEND_910 = Chip("910", 24, 192 * 1024, 128 * 1024, 1800, 1.6e6, 727e6, 364e6, 8192, 32768, 200_000_000, has_fp8=False)
ASCEND_950 = Chip("950", 28, 248 * 1024, 256 * 1024, 1650, 1.6e6, 757e6, 378e6, 65535, 65535, 500_000_000, has_fp8=True)
CHIPS = {chip.name: chip for chip in (ASCEND_910, ASCEND_950)}
