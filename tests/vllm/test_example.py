"""examples/vllm_glm, installed and loaded as `vllm serve` would, beside vLLM's own GLM."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_npu
from deployments import A3, ALL, DP, EP, TP
from pypto_glm.model import Glm4MoeForCausalLM
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CUDAGraphMode, KVTransferConfig, VllmConfig, set_current_vllm_config
from vllm_ascend.compilation import compiler_interface

import pypto_moe
from harness import RELEASE, device, example
from harness.checkpoints import checkpoint, clear_tokens
from harness.comparison import W8A8_TOLERANCE, assert_close, own_tokens, run
from harness.server import WORKSPACE, batches_of, graphs, serve
from harness.timed import start
from pypto_moe.interfaces import weights
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.serving import widened_copy

SHARED_DP = {"ascend": {"enable_shared_expert_dp": True}}
SHORT = batches_of(3) | {"max_num_seqs": 2}
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
LAYOUTS = {
    "tp": TP,
    "tp_ep": TP | EP,
    "tp_ep_mc2": TP | EP | A3,
    "tp_ep_shared_dp": TP | EP | SHARED_DP,
    "dp": {"data_parallel_size": 2},
    "dp_ep": DP,
    "dp_ep_mc2": DP | A3,
    "dp_tp_ep": DP | TP,
    "dp_tp_ep_mc2_shared_dp": DP | TP | A3 | SHARED_DP,
    "tp_overlap": TP | {"ascend": {"multistream_overlap_shared_expert": True}},
}


def counted(server):
    """A run, and how often it called each collective."""
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(torch.distributed, name, wraps=getattr(torch.distributed, name))
            )
            for name in COLLECTIVES
        }
        return run(server), {name: spy.call_count for name, spy in spies.items()}


def stock_and_example(arguments, shared="W8A8_DYNAMIC"):
    model = checkpoint("glm4_moe", shared=shared)
    stock = counted(serve(model, "", **arguments))
    return own_tokens(model), stock, counted(example.serve(model, **arguments))


def assert_matches(results, shared="W8A8_DYNAMIC"):
    for x, (stock, stock_collectives), (ours, collectives) in results:
        assert (stock.kernels, ours.kernels) == ([], ["moe_fusion"]) and stock.ran - ours.ran == set(ALL)
        assert_close(ours.result, stock.result, checkpoint("glm4_moe", shared=shared).block, x)
        assert collectives == stock_collectives


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_matches_the_stock_block_with_the_same_collectives(ranks_for, layout):
    results = ranks_for(LAYOUTS[layout])(stock_and_example, LAYOUTS[layout])
    assert_matches(results)
    if layout in ("tp", "tp_ep"):
        assert [collectives["all_reduce"] for *_, (_, collectives) in results] == [1, 1]


@pytest.mark.parametrize("shared", ["W8A8_DYNAMIC", "FLOAT"])
def test_it_matches_on_one_rank(shared):
    assert_matches([stock_and_example({}, shared)], shared)


@pytest.mark.parametrize("layout", ["tp_ep_mc2", "dp_ep_mc2"])
def test_padding_rows_reach_mc2_with_distinct_ids(ranks, layout):
    def dispatched():
        server = example.serve(checkpoint("glm4_moe"), **LAYOUTS[layout])
        name = "npu_moe_distribute_dispatch_v2"
        with mock.patch.object(torch_npu, name, wraps=getattr(torch_npu, name)) as dispatch:
            run(server)
        return dispatch.call_args.kwargs["expert_ids"].tolist()

    first, second = ranks(dispatched)
    assert second[-1] == [0, 1, 2, 3]  # a row that the exchange has added
    assert all(len(set(ids) & set(range(16))) == 4 for ids in first + second)


def test_it_starts_on_two_ranks_and_logs_what_the_docs_show(ranks):
    def started():
        server = example.serve(checkpoint("glm4_moe"), **TP | EP | SHARED_DP | batches_of(16) | graphs())
        server.start(profiles=True)
        return server.logged(), run(server).kernels

    (log, first), (_, second) = ranks(started)
    assert first == second == ["moe_fusion"]
    title, layers, *notes, copy = log.splitlines()
    assert (title, layers) == ("pypto-moe replaces 1 of 1 MoE layers", "  layer 1: moe_fusion")
    assert notes == [
        "    in one launch: gate, top-k, shared expert",
        "    called by pypto_glm.model.Glm4MoeForCausalLM.launch",
    ]
    assert "\n".join(notes) in (Path(__file__).parents[2] / "docs/model-code.md").read_text() and "widened copy" in copy


def test_every_variant_is_compiled_and_counted_before_the_kv_cache_is_sized():
    def variants():
        return {(str(launch.keywords), launch.tensors["w13"].dtype) for launch in server.launches}

    model, arguments = checkpoint("glm4_moe"), batches_of(65) | graphs(sizes=(4,))
    stock = serve(model, "", **arguments).start(profiles=True)
    server, compiled, used = example.serve(model, **arguments), set(), {}
    server.worker.model_runner.profile_run.side_effect = lambda **_: compiled.update(variants())
    assert stock - server.start(profiles=True) == device.POOL + 2 * WORKSPACE + server.deployment.copied_bytes()
    for tokens, mode in ((4, CUDAGraphMode.FULL), (64, CUDAGraphMode.NONE), (65, CUDAGraphMode.NONE)):
        server(torch.zeros(tokens, 192, dtype=torch.bfloat16), aclgraph_runtime_mode=mode)
        (used[tokens],) = variants()
    assert set(used.values()) == compiled
    assert [dtype for _, dtype in used.values()] == [torch.bfloat16, torch.bfloat16, torch.int8]


@support_torch_compile
class Compiled(torch.nn.Module):
    """Stands for vLLM's `Glm4MoeModel`, whose norms and attention need an NPU. Both models share that class too."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "", block):
        super().__init__()
        self.block = block

    def forward(self, x: torch.Tensor):
        return self.block(x)


# Where CI is set, torch refuses an op that returns its input, as vLLM-Ascend's all-reduce does. Users get a warning.
@torch._functorch.config.patch(error_on_custom_op_aliasing=False)
def test_vllm_saves_its_graph_and_keeps_it_apart_from_the_stock_one(monkeypatch, tmp_path):
    model = checkpoint("glm4_moe")
    x = clear_tokens(model.block, 3)
    passes = dict.fromkeys(("enable_npugraph_ex", "fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add"), False)

    def started(serve):
        """The graphs that it has saved and loaded, and its kernels."""
        torch.compiler.reset()
        server, before = (
            serve(model, "", ascend={"ascend_compilation_config": passes}, **graphs()),
            compilation_counter.clone(),
        )
        with set_current_vllm_config(server.config):
            result = server(x, block=Compiled(vllm_config=server.config, block=server.block))
        assert row_error(result, model.block(x[None].float())[0]) < W8A8_TOLERANCE
        counts = (f"num_aot_artifacts_{event}" for event in ("saved", "loaded"))
        return *(getattr(compilation_counter, name) - getattr(before, name) for name in counts), server.kernels

    if RELEASE < "0.35":  # these are made for torch 2.10. On ours, even stock needs what 0.35 does here
        uncached = torch._functorch.config.patch(enable_autograd_cache=False)
        monkeypatch.setattr(compiler_interface, "compile_fx", uncached(compiler_interface.compile_fx))
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", "0")  # as the Ascend platform sets it
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # vLLM sets it for good
    assert [started(each) for each in (serve, example.serve, example.serve, serve)] == [
        (1, 0, []),
        (1, 0, ["moe_fusion"]),
        (0, 1, ["moe_fusion"]),
        (0, 1, []),
    ]


def test_a_wide_shared_expert_gets_no_copy(monkeypatch):
    monkeypatch.setattr(weights, "MOST_WIDENED_ELEMENTS", 192 * 127)
    assert example.serve(checkpoint("glm4_moe")).deployment.copies == []


def test_widening_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(pypto_moe, "fuse_vllm_block", functools.partial(pypto_moe.fuse_vllm_block, widen=False))
    assert_matches([stock_and_example({})])
    assert example.serve(checkpoint("glm4_moe")).deployment.copies == []


def test_auto_times_the_launch_and_uses_it_where_it_wins():
    with example.installed():
        server = start(lambda way, tokens, replayed: 50 if tokens == 1 else 200, "auto", **SHORT | graphs(sizes=(2,)))
    assert "called by pypto_glm" in server.logged()
    for tokens, kernels in ((1, ["moe_fusion"]), (3, [])):
        server(torch.zeros(tokens, 192, dtype=torch.bfloat16))
        assert server.kernels == kernels


def test_other_models_stay_stock():
    server = example.serve(checkpoint("qwen3_moe"))
    assert server.deployment is None and server.logged() == ""


def test_a_block_that_the_model_does_not_fuse_stays_stock(monkeypatch):
    def fuse(block, launch, fuse=pypto_moe.fuse_vllm_block):
        return fuse(block, launch) if ".1." in block.experts.layer_name else None

    monkeypatch.setattr(pypto_moe, "fuse_vllm_block", fuse)
    server = example.serve(checkpoint("glm4_moe", num_hidden_layers=3))
    assert (
        server.summary().endswith("layer 2: stock\n    the model's code does not fuse it") and not run(server).kernels
    )


REFUSED = "pypto-moe cannot serve layer 1 with the model's own launch: "


def test_lora_is_refused_by_name():
    with pytest.raises(ValueError, match=f"{REFUSED}LoRA is on"):
        example.serve(checkpoint("glm4_moe"), enable_lora=True)


if RELEASE >= "0.35":

    def test_a_shared_expert_with_its_own_group_is_refused_by_name(ranks):
        def refused():
            ascend = {"finegrained_tp_config": {"shared_expert_tensor_parallel_size": 2}}
            ascend["recompute_scheduler_enable"] = True  # vLLM-Ascend allows it only on such a decode node
            decode_node = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_consumer")
            with (
                mock.patch.object(KVTransferConfig, "has_connector", lambda _, name: name == "PreemptOffloadConnector"),
                pytest.raises(ValueError, match=f"{REFUSED}.*shared_expert_tensor_parallel_size"),
            ):
                example.serve(checkpoint("glm4_moe"), ascend=ascend, kv_transfer_config=decode_node, **DP | graphs())

        ranks(refused)


def test_a_launch_with_a_bad_argument_is_refused_at_the_load(monkeypatch):
    monkeypatch.setattr(
        Glm4MoeForCausalLM, "launch", functools.partialmethod(Glm4MoeForCausalLM.launch, scoring_func="x")
    )
    with pytest.raises(ValueError, match=f"{REFUSED}.* fails: scoring_func"):
        example.serve(checkpoint("glm4_moe"))


def test_a_wrong_result_stops_the_start(monkeypatch):
    monkeypatch.setattr(widened_copy, "dequantize", lambda *arguments: weights.dequantize(*arguments).mul_(1.1))
    server = example.serve(checkpoint("glm4_moe"), **SHORT)
    with pytest.raises(ValueError, match=f"{REFUSED}on 1 tokens our result is off the stock one"):
        server.start(profiles=True)


def test_a_block_without_an_moe_layer_is_refused(monkeypatch):
    fuse = pypto_moe.fuse_vllm_block
    monkeypatch.setattr(pypto_moe, "fuse_vllm_block", lambda block, launch: fuse(block.gate, launch))
    with pytest.raises(ValueError, match=f"{REFUSED}its block must hold one of vLLM's MoE layers, and holds 0"):
        example.serve(checkpoint("glm4_moe"))


def test_an_entry_point_that_forgets_register_vllm(monkeypatch):
    monkeypatch.setattr(pypto_moe, "register_vllm", lambda: None)
    with pytest.raises(RuntimeError, match=r"must call pypto_moe\.register_vllm"):
        example.serve(checkpoint("glm4_moe"))
