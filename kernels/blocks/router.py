"""From logits to expert ids and weights."""

import pypto

from pypto_moe.kernels.blocks.matmul import total
from pypto_moe.kernels.blocks.rows import Rows, tile_rows, unshared
from pypto_moe.kernels.blocks.scoring import SCORING_FUNCTIONS
from pypto_moe.kernels.jit import given
from pypto_moe.kernels.sizes import (
    MAX_REDUCTION_ROWS,
)
from pypto_moe.kernels.specs import Routing

# The chip's sort pads with -inf and does not order NaN, so choices are held within +-LIMIT.
LIMIT = 1e30
EXCLUDED = -1e35


def _exclude_groups(rows: Rows, choice: pypto.Tensor, routing: Routing, task_rows: int) -> pypto.Tensor:
    """Push the experts outside each token's best groups below every other choice."""
    experts, groups = choice.shape[1], routing.groups
    members = experts // groups
    by_group = Rows(0, rows.size * groups, rows.valid * groups)
    group_rows = min(task_rows * groups, MAX_REDUCTION_ROWS)

    grouped = _reshape(by_group, pypto.minimum(choice, LIMIT), members)
    tile_rows(group_rows, members)
    if routing.group_score == "max":
        score = pypto.amax(grouped, -1, True)
    else:
        score = pypto.sum(pypto.topk(grouped, 2, -1, True)[0], -1, True)

    score = _reshape(rows, score, groups)
    tile_rows(task_rows, groups)
    kept = pypto.topk(score, routing.kept_groups, -1, True)[1]
    penalty = _reshape(by_group, pypto.scatter(rows.full(groups, EXCLUDED), 1, kept, 0.0), 1)

    tile_rows(by_group.size, members)  # PyPTO's broadcast of part of a tile breaks the pto headers' rules
    masked = _reshape(rows, pypto.add(unshared(grouped), penalty), experts)
    tile_rows(task_rows, experts)
    return masked


def _reshape(rows: Rows, x: pypto.Tensor, width: int) -> pypto.Tensor:
    return pypto.reshape(x, [rows.size, width], valid_shape=[rows.valid, width])


def _route(
    rows: Rows, logits: pypto.Tensor, bias: pypto.Tensor, routing: Routing, task_rows: int
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """Weights and ids of each row's best experts, best first."""
    scores = SCORING_FUNCTIONS[routing.scoring](rows, logits)
    choice = scores if given(bias) is None else pypto.add(scores, rows.repeat(bias))
    choice = pypto.where(pypto.ge(choice, -LIMIT), choice, -LIMIT)
    if routing.groups > 1:
        choice = _exclude_groups(rows, choice, routing, task_rows)

    ids = pypto.topk(choice, routing.top_k, -1, True)[1]
    weights = pypto.gather(scores, 1, ids)
    if routing.renormalize:
        weights = pypto.div(unshared(weights), pypto.add(pypto.sum(weights, -1, True), 1e-20))
    return pypto.mul(weights, routing.factor), ids


def store_routes(
    rows: Rows,
    terms: list[pypto.Tensor],
    bias: pypto.Tensor,
    topk_weights: pypto.Tensor,
    topk_ids: pypto.Tensor,
    routing: Routing,
    columns: tuple[int, int],
    task_rows: int,
) -> None:
    """Route the rows whose logits are the sum of `terms`. Weights and ids start at `columns` of their buffers."""
    # Groups need reshapes, which stay within a task only if they take a whole tensor of one tile.
    step = task_rows if routing.groups > 1 else rows.size
    for first in range(0, rows.size, step):
        part = rows.part(first, step)
        tile_rows(task_rows, terms[0].shape[1])
        logits = total(terms if part is rows else [Rows(first, step, part.valid).load(term) for term in terms])
        weights, ids = _route(part, logits, bias, routing, task_rows)
        part.store(weights, topk_weights, columns[0])
        part.store(ids, topk_ids, columns[1])
