"""Every case of the four golden test files, for the tests that check those files without an NPU."""

import importlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

OPS = ("gate", "select_experts", "ffn_shared_expert_quant", "moe_fusion")


class GoldenCase(NamedTuple):
    op: str
    body: Callable
    parameters: dict

    def run(self, fixtures, **most):
        """Call the test with no size above its value in `most`."""
        sizes = {name: min(self.parameters[name], most[name]) for name in most.keys() & self.parameters.keys()}
        given = fixtures | self.parameters | sizes
        self.body(**{name: given[name] for name in inspect.signature(self.body).parameters})


def _cases():
    for op in OPS:
        for name, body in vars(importlib.import_module(f"test_{op}")).items():
            if name.startswith("test_"):
                assert sorted(mark.name for mark in body.pytestmark) == ["parametrize", "soc"], name
                names, rows = next(mark.args for mark in body.pytestmark if mark.name == "parametrize")
                for row in rows:
                    yield f"{op}-{name}-{row.id}", GoldenCase(op, body, dict(zip(names, row.values, strict=True)))


GOLDEN_CASES = dict(_cases())
