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

    def held_bytes(self, variants: int) -> int:
        """What PyPTO holds of the device for so many compiled variants. It takes whole blocks of 1 GiB."""
        return -(-variants * self.variant_bytes // 2**30) * 2**30

    @property
    def is_950(self) -> bool:
        return self.name == "950"

    @property
    def l2_bytes(self) -> int:
        """Of the largest model."""
        return (128 if self.is_950 else 192) << 20


# The 910B1 and the 950PR.
ASCEND_910 = Chip("910", 24, 192 * 1024, 128 * 1024, 1800, 1.6e6, 727e6, 364e6, 8192, 32768, 200_000_000, has_fp8=False)
ASCEND_950 = Chip("950", 28, 248 * 1024, 256 * 1024, 1650, 1.6e6, 757e6, 378e6, 65535, 65535, 500_000_000, has_fp8=True)
CHIPS = {chip.name: chip for chip in (ASCEND_910, ASCEND_950)}

# Each model of them, by the name that CANN gives it after "Ascend".
MODELS = {
    **dict.fromkeys(("910B1", "910B2", "910B2C", "910_9381", "910_9382", "910_9391", "910_9392"), ASCEND_910),
    **dict.fromkeys(("910B3", "910B4", "910B4-1", "910_9361", "910_9362", "910_9372"), ASCEND_910.with_cores(20)),
    **dict.fromkeys(("950PR_9579", "950DT_9572"), ASCEND_950),
    **dict.fromkeys(("950PR_9589", "950DT_9581", "950DT_9582"), ASCEND_950.with_cores(32)),
}
