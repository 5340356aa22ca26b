"""Holds the kernels to what PyPTO 0.2.0 and the PyPTO inside CANN 9.1 and 9.2 have in common.

Check a name or an option against the source of all three before adding it here.
"""

import ast
import inspect
from pathlib import Path

import pytest

from pypto_moe.interfaces.runtime.npu import compiles
from pypto_moe.kernels import sizes
from pypto_moe.kernels.releases import Release

pytestmark = [pytest.mark.any_pypto, pytest.mark.quick]

SOURCES = sorted(Path(sizes.__file__).parent.rglob("*.py"))
NAMES = """
    DYNAMIC STATIC Tensor SymbolicScalar DataType DT_FP32 DT_FP16 DT_BF16 DT_INT32 DT_INT16 DT_INT8 RunMode.NPU
    TileOpFormat.TILEOP_ND CastMode.CAST_RINT CastMode.CAST_ROUND CastMode.CAST_TRUNC SaturationMode.ON
    frontend.jit experimental.set_operation_options set_pass_options set_vec_tile_shapes set_cube_tile_shapes
    abs add amax assemble bytes_of cast div exp expand_clone full gather ge loop matmul maximum min minimum mul
    reshape scatter sqrt sub sum topk view where
    DT_FP8E4M3 CastMode.CAST_FLOOR CastMode.CAST_CEIL arange cumsum index_select is_loop_begin is_loop_end max
    amin concat eq get_vec_tile_shapes set_matrix_size tensor transpose unsqueeze
    CachePolicy.NONE_CACHEABLE ROUND_DOWN ROUND_UP quant_mx scaled_mm
"""
KEYWORDS = {"valid_shape", "b_trans", "combine_axis", "format", "vec_nbuffer_setting", None}
KEYWORDS |= {
    "dtype",
    "inplace",
    "reduce",
    "submit_before_loop",
    "cube_l1_reuse_setting",
    "cube_nbuffer_setting",
    "sg_set_scope",
}
SCRATCH_WITHIN_A_TRIP = {"_as_whole"}  # helpers whose scratch no other loop sees, which needs no name in the kernel
NOT_IN_KERNELS = (ast.While, ast.Break, ast.Continue, ast.Return, ast.FunctionDef, ast.Lambda, ast.comprehension)


def problems(source):
    tree = ast.parse(source)
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and id(node) not in inner:
            root, _, name = ast.unparse(node).partition(".")
            if root == "pypto" and name not in NAMES.split():
                yield f"pypto.{name}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("pypto."):
            yield from (f"keyword {word.arg}" for word in node.keywords if word.arg not in KEYWORDS)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            banned = ("torch", "__future__", "pypto_moe.interfaces", "pypto_moe.tools")
            yield from (f"import {module}" for module in modules if module.startswith(banned))
        elif isinstance(node, ast.FunctionDef):
            yield from function_problems(node)


def function_problems(function):
    body = [node for statement in function.body for node in ast.walk(statement)]
    text = ast.unparse(function)
    parameters = {argument.arg for argument in function.args.args}
    for node in body:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in parameters:
            yield f"assigns to {node.id}"
    if any("frontend.jit" in ast.unparse(decorator) for decorator in function.decorator_list):
        yield from (type(node).__name__ for node in body if isinstance(node, NOT_IN_KERNELS))
        if "combine_axis=" not in text:
            yield "no combine_axis"
    elif "pypto.loop(" in text or ("pypto.tensor(" in text and function.name not in SCRATCH_WITHIN_A_TRIP):
        yield "loop or scratch in a helper"


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_kernel_source_is_portable(path):
    assert list(problems(path.read_text())) == []


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("pypto.index_add(a, 0, b, c)", "pypto.index_add"),
        ("pypto.add(a, b, alpha=2)", "keyword alpha"),
        ("from __future__ import annotations", "import __future__"),
        ("def helper(x):\n x = 1", "assigns to x"),
        ("def helper():\n pypto.loop(1)", "loop or scratch in a helper"),
        ("@pypto.frontend.jit\ndef kernel():\n while True: pass", "While"),
        ("@pypto.frontend.jit\ndef kernel():\n pass", "no combine_axis"),
    ],
)
def test_the_check_bites(source, problem):
    assert problem in problems(source)


@pytest.mark.parametrize("version", Release)
def test_jit_options_of_each_version(monkeypatch, version):
    compiles.redirect_output()
    from pypto_moe.kernels import jit

    names = ["runtime_options", "pass_options"] + ["new_ir"] * (version >= Release.CANN_9_2)
    signature = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    monkeypatch.setattr(jit.pypto.frontend.jit, "__signature__", signature, raising=False)
    monkeypatch.setattr(jit, "RELEASE", version)
    options = jit.jit_options(blocks_in_flight=4, reads_values=True)
    assert list(options) == names and not options.get("new_ir")
    bypass = {"sg_set_tunevf_mode"} if version is Release.CANN_9_1 else set()
    assert set(options["pass_options"]) == {"vec_nbuffer_setting", "cube_l1_reuse_setting"} | bypass
    later = set() if version is Release.WHEEL else {"launch_early_mode"}
    assert set(options["runtime_options"]) == {"run_mode", "stitch_function_max_num"} | later
