"""The default tiling of a shared expert and its gate for up to 32 tokens.

So few tokens leave the cores little to do, and the scheduler starts a stage's tasks one by one. More tasks shorten
each task and delay the last, so each matmul takes the tiles with which its last task should end first.
"""

from typing import NamedTuple

from pypto_moe.kernels.sizes import ALIGNMENT, L1_BYTES_IN_ONE_LOAD, SORT_ELEMENTS, ceil_div, fits_l1, round_up
from pypto_moe.kernels.specs import Number
from pypto_moe.kernels.tiling.choices import Space, split_options
from pypto_moe.kernels.tiling.classes import FfnTiling, FusionTiling, MatmulTiling
from pypto_moe.kernels.tiling.problem import Problem

MOST_TOKENS = 32
START_CYCLES = 400  # between the starts of two tasks
LOAD_CYCLES = 1400  # of any load, beside its bytes
BYTES_PER_CYCLE = 80  # that one core loads and multiplies
QUANTISED_ELEMENTS = 14 * 1024  # of a tile. Quantising needs fewer temporaries than an activation


class Product(NamedTuple):
    """[block, inner] x [inner, outer]."""

    block: int
    inner: int
    outer: int
    item_bytes: int
    is_scaled: bool = False  # a vector task follows each of its tasks

    @property
    def m(self) -> int:
        return max(self.block, 16)

    @property
    def weight_bytes(self) -> int:
        return self.inner * self.outer * self.item_bytes

    def depth(self, splits: int) -> int:
        return round_up(ceil_div(self.inner, splits), ALIGNMENT)

    def loads(self, n: int, splits: int) -> dict[int, int]:
        """Each k that fits, with the loads that a task then makes."""
        depth, loads = self.depth(splits), {}
        if fits_l1(self.m, depth, n, depth, self.item_bytes, L1_BYTES_IN_ONE_LOAD):
            loads[depth] = 2
        for steps in range(2, max(depth // 64, 2) + 1):
            k = round_up(ceil_div(depth, steps), 128 if depth > 512 and steps * 128 <= depth else ALIGNMENT)
            if fits_l1(self.m, k, n, k, self.item_bytes):
                x_stays = depth % k == 0 and fits_l1(self.m, depth, n, k, self.item_bytes)
                loads[k] = ceil_div(depth, k) + (1 if x_stays else ceil_div(depth, k))
        return loads

    def tasks(self, n: int, splits: int) -> int:
        return ceil_div(self.outer, n) * splits

    def cycles(self, n: int, splits: int, cores: int) -> float:
        """An estimate, up to the end of what its consumer pays for these tiles."""
        tasks = self.tasks(n, splits)
        sums = 4 * self.block * n * (6 if self.is_scaled else 2)  # storing and scaling them is slower than loading
        moved = (self.m + n) * self.depth(splits) * self.item_bytes + sums
        each = LOAD_CYCLES * min(self.loads(n, splits).values()) + moved / BYTES_PER_CYCLE
        adding = (splits - 1) * (LOAD_CYCLES + min(self.block * self.outer, 8192) * 4 / BYTES_PER_CYCLE)
        return START_CYCLES * tasks + each * ceil_div(tasks, cores) + adding


def _matmul(space: Space, name: str, product: Product, cores: int, may_split: bool = True) -> MatmulTiling:
    widths = sorted(space.widths(product.m, product.outer, product.item_bytes, range(1, space.chip.cube_cores + 1)))

    def best_width(splits: int) -> int:
        return min(widths, key=lambda n: product.cycles(n, splits, cores))

    options = split_options(product.inner) if may_split else [1]
    splits = space.pick(f"{name}.splits", options, min(options, key=lambda s: product.cycles(best_width(s), s, cores)))
    n = space.pick(f"{name}.n", widths, best_width(splits))
    loads = product.loads(n, splits)
    k = space.pick(f"{name}.k", loads, min(loads, key=loads.__getitem__))
    return MatmulTiling(product.m, n, k, splits).loading_x_once(product.inner, product.item_bytes)


def serves(problem: Problem) -> bool:
    return problem.max_tokens <= MOST_TOKENS and problem.format.weight is not Number.MXFP8


def _up(problem: Problem) -> Product:
    return Product(problem.max_tokens, problem.hidden, problem.up_width, problem.format.cube_bytes)


def shared_expert(space: Space, problem: Problem, up_cores: int) -> FfnTiling:
    block, item_bytes = problem.max_tokens, problem.format.cube_bytes
    last = Product(block, problem.intermediate, problem.hidden, item_bytes, is_scaled=item_bytes == 1)
    down = _matmul(space, "down", last, space.chip.cube_cores, may_split=False)
    out_columns = round_up(down.n // space.pick("out_parts", (1, 2), 1), ALIGNMENT)
    return FfnTiling(
        block,
        quant_rows=space.task_rows("quant_rows", block, problem.hidden, 4, QUANTISED_ELEMENTS),
        up=_matmul(space, "up", _up(problem), up_cores),
        act_rows=space.task_rows("act_rows", block, 2 * problem.intermediate, 16),
        down=down,
        out_rows=space.task_rows("out_rows", block, out_columns, block, 16 * 1024),
        out_columns=out_columns,
        vector_merge=space.pick("merge", (1, 2, 4) if block > 4 else (1,), 1),
        cube_merge=1,
    )


def fusion(space: Space, problem: Problem) -> FusionTiling:
    """The gate runs beside the up projection, and may end later, since fewer stages follow it."""
    cores, block = space.chip.cube_cores, problem.max_tokens
    logits = Product(block, problem.hidden, problem.experts, problem.gate_bytes)
    share = logits.weight_bytes / (logits.weight_bytes + 1.4 * _up(problem).weight_bytes)
    most = cores // (3 if problem.format.cube_bytes == 1 else 2)  # an 8-bit expert takes two stages more
    gate = _matmul(space, "gate", logits, max(min(round(cores * share + 0.5), most), 1))
    ffn = shared_expert(space, problem, max(cores - logits.tasks(gate.n, gate.splits), 1))
    logit_rows = space.task_rows("logit_rows", block, problem.experts, 16, SORT_ELEMENTS)
    return FusionTiling(**vars(ffn), gate=gate, logit_rows=logit_rows)
