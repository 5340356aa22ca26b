"""The default tiling of the routed experts on a fixed schedule."""

from pypto_moe.kernels.sizes import ALIGNMENT, VECTOR_ELEMENTS, ceil_div, round_up
from pypto_moe.kernels.tiling.choices import POWERS_OF_TWO, Space
from pypto_moe.kernels.tiling.classes import MatmulTiling, PlacesTiling
from pypto_moe.kernels.tiling.decode import BYTES_PER_CYCLE, START_CYCLES, Product
from pypto_moe.kernels.tiling.problem import Problem

IDLE_CYCLES = 5000  # of a cube core between two tasks
MOST_TASK_BYTES = 12 << 20  # of weights. PyPTO unrolls a task's tiles, and the chip's stack is small
MOST_PER_TRIP = 6  # a core takes over 1,000 cycles to read each place's expert
SUMMED_COLUMNS = 768


def _tasks_for_each(product: Product, trips: int, cores: int) -> int:
    """How many tasks share one expert's matmul, so that all experts' are done first."""

    def cycles(tasks: int) -> float:
        each = product.weight_bytes / tasks / BYTES_PER_CYCLE + IDLE_CYCLES
        return START_CYCLES * min(trips * tasks, cores) + ceil_div(trips * tasks, cores) * each

    least = ceil_div(product.weight_bytes, MOST_TASK_BYTES)
    return min(range(least, least + cores), key=cycles)


def _matmul(space: Space, name: str, product: Product, tasks: int) -> MatmulTiling:
    widths = space.widths(product.m, product.outer, product.item_bytes, range(1, space.chip.cube_cores + 1))
    n = space.pick(f"{name}.n", widths, product.outer / tasks)
    loads = product.loads(n, 1)
    return MatmulTiling(product.m, n, space.pick(f"{name}.k", loads, min(loads, key=loads.__getitem__)))


def places(space: Space, problem: Problem) -> PlacesTiling:
    """Each core gets two tasks of each matmul, so that the first one's activation runs beside the second."""
    block, hidden, cores = problem.max_tokens, problem.hidden, space.chip.cube_cores
    first = Product(block, hidden, problem.up_width, problem.format.cube_bytes)
    last = Product(block, problem.intermediate, hidden, problem.format.cube_bytes)
    most = max(min(MOST_TASK_BYTES // first.weight_bytes, MOST_PER_TRIP, problem.experts), 1)
    group = space.pick("group", range(1, most + 1), ceil_div(problem.experts, 2 * cores))
    trips = ceil_div(problem.experts, group)
    trips = max(trips, 2 * cores) if group > 1 and problem.experts > 2 * cores else trips
    up_tasks, down_tasks = (1 if group > 1 else _tasks_for_each(each, trips, cores) for each in (first, last))
    down = _matmul(space, "down", last, down_tasks)
    strips = space.pick("strips", range(1, 9), max(min(hidden / SUMMED_COLUMNS, 2 * cores / block), 1))
    return PlacesTiling(
        block,
        quant_rows=space.pick("quant_rows", (rows for rows in POWERS_OF_TWO if rows <= block), max(block / 4, 1)),
        up=_matmul(space, "up", first, up_tasks),
        act_rows=space.task_rows("act_rows", block, 2 * problem.intermediate, 16, VECTOR_ELEMENTS // first.item_bytes),
        down=down,
        out_rows=1,
        out_columns=round_up(ceil_div(hidden, strips), ALIGNMENT),
        vector_merge=1,
        cube_merge=space.pick("cube_merge", range(1, 9), ceil_div(ceil_div(hidden, down.n), down_tasks)),
        trips=trips,
        group=group,
    )
