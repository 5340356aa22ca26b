"""The 16-bit copy of a W8A8 shared expert: when it is made, what it costs, and how it follows the weights."""

import functools
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from deployments import ALL, DEPLOYMENTS
from safetensors.torch import load_file
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.model_loader.reload import layerwise
from vllm.v1.worker.worker_base import WorkerWrapperBase
from vllm_ascend.worker.worker import NPUWorker

from harness import device, example
from harness.checkpoints import checkpoint, clear_tokens
from harness.comparison import W8A8_TOLERANCE, run
from harness.server import batches_of, graphs, runner_with, serve
from harness.timed import start
from pypto_moe.interfaces import weights
from pypto_moe.interfaces.model.comparison import row_error
from pypto_moe.interfaces.serving import widened_copy
from pypto_moe.interfaces.vllm_plugin import probing, takeover

OVERLAP = {"multistream_overlap_shared_expert": True}
SHORT = batches_of(3) | {"max_num_seqs": 2}
TWO_RANGES = batches_of(8) | graphs(sizes=(2, 4, 8))  # 2 and 4 tokens share a variant
COPY_BYTES = 2 * 3 * 192 * 128
DOWN = "model.layers.1.mlp.shared_experts.down_proj.weight"


def read_at(server, tokens):
    """The type of the shared expert's weights in a captured launch."""
    server(torch.zeros(tokens, 192, dtype=torch.bfloat16), aclgraph_runtime_mode=CUDAGraphMode.FULL)
    return server.launches[0].tensors["w13"].dtype


def variants(server):
    return {(launch.kernel.name, str(launch.keywords), launch.tensors["w13"].dtype) for launch in server.launches}


def widened_takes(us):
    return lambda way, tokens, replayed: us.get(tokens, 95) if way == "widened" and replayed else 90


@pytest.mark.parametrize(
    ("switches", "ascend", "kernel"),
    [
        ("1,widen", {}, "moe_fusion"),
        ("1,widen", OVERLAP, "moe_fusion"),
        ("widen,-moe_fusion", {}, "ffn_shared_expert_quant"),
    ],
)
def test_a_forced_copy_serves(switches, ascend, kernel):
    model = checkpoint("glm4_moe")
    server, x = serve(model, switches, ascend, **SHORT), clear_tokens(model.block, 3)
    server.start()
    assert row_error(server(x), model.block(x[None].float())[0]) < W8A8_TOLERANCE
    assert server.kernels == [kernel] and server.launches[0].tensors["w2"].dtype == torch.bfloat16
    assert "widened copy of 0.1 MiB in each layer" in server.logged()
    assert server.said[-1].getMessage().endswith("The widened copies take 0.1 MiB more.")


def test_a_forced_copy_on_two_ranks(ranks):
    def served():
        server = serve(checkpoint("glm4_moe"), "1,widen", **DEPLOYMENTS["overlap"].arguments, **batches_of(16))
        server.start()
        return run(server)

    for ours in ranks(served):
        assert ours.kernels == ["moe_fusion"] and ours.ran.isdisjoint(ALL), ours.summary


@pytest.mark.parametrize(
    ("switches", "shared", "most", "ways"),
    [
        ("1", "W8A8_DYNAMIC", 192 * 128, ("ours",)),
        ("auto,-widen", "W8A8_DYNAMIC", 192 * 128, ("ours",)),
        ("auto", "W8A8_DYNAMIC", 192 * 128, ("ours", "widened")),
        ("auto", "W8A8_DYNAMIC", 192 * 127, ("ours",)),
        ("1,widen", "W8A8_DYNAMIC", 192 * 127, ("widened",)),
        ("1,widen", "FLOAT", 192 * 128, ("ours",)),
    ],
)
def test_who_gets_a_copy(monkeypatch, switches, shared, most, ways):
    monkeypatch.setattr(weights, "MOST_WIDENED_ELEMENTS", most)
    server = serve(checkpoint("glm4_moe", shared=shared), switches)
    assert server.deployment.takeovers[0].ways == ways
    assert ("not widened" in server.summary()) == (shared == "FLOAT")


def test_each_range_of_tokens_keeps_one_variant():
    """The copy wins by less at 2 tokens than it loses at 4."""
    server = start(widened_takes({2: 85, 4: 99, 8: 70}), "auto", **TWO_RANGES)
    assert [read_at(server, tokens) for tokens in (2, 4, 8)] == [torch.int8, torch.int8, torch.bfloat16]
    assert ["replay", "2", "100.0", "90.0", "85.0", "ours"] in map(str.split, server.logged().splitlines())
    again = variants(start(widened_takes({}), "auto", fresh=False, **TWO_RANGES))
    assert sorted(str(dtype) for *_, dtype in again) == ["torch.bfloat16", "torch.int8", "torch.int8"]


def test_the_copy_is_timed_against_the_second_stream():
    server = start(widened_takes({2: 70}), "auto", ascend=OVERLAP, **SHORT | graphs(sizes=(2,)))
    assert read_at(server, 2) == torch.bfloat16 and not any(is_apart for _, is_apart in server.stock_calls)


def test_a_copy_that_lost_is_freed_and_never_made_again(monkeypatch):
    """vLLM drops a captured size after its profile, as it may for the sake of an attention backend."""
    made = []

    def dequantize(*arguments):
        made.append(weakref.ref(copy := weights.dequantize(*arguments)))
        return copy

    def profile(server):
        server.start = functools.partial(server.start, profiles=True)
        settle = functools.partial(vars(server.config.compilation_config).update, cudagraph_capture_sizes=[1])
        server.worker.model_runner.profile_run.side_effect = lambda **_: settle()

    monkeypatch.setattr(widened_copy, "dequantize", dequantize)
    arguments = SHORT | graphs(sizes=(1, 2)) | {"prepare": profile}
    server = start(widened_takes({1: 89.5}), "auto", **arguments)
    assert read_at(server, 1) == torch.int8 and [copy() for copy in made] == [None, None]
    assert "widened cop" not in server.said[-1].getMessage()
    again = start(widened_takes({1: 50}), "auto", fresh=False, **arguments)
    assert len(made) == 2 and {dtype for *_, dtype in variants(again)} == {torch.int8}


def test_the_kv_cache_leaves_room_for_the_copies():
    def available(switches):
        server = serve(checkpoint("glm4_moe", num_hidden_layers=3), switches, **SHORT)
        return server.start(profiles=True), server.deployment.copied_bytes()

    (without, _), (widened, copied) = available("1"), available("1,widen")
    assert without - widened == copied >= 2 * COPY_BYTES


def test_the_self_check_accepts_rows_with_outliers(monkeypatch):
    """On these, the W8A8 layer is too far from a right widened result to be its baseline."""

    def with_outliers(layer, *arguments):
        x = probing.random_tokens(layer, *arguments)
        x[:, 0] = 200
        return x

    def ignore_the_outliers(block):
        block.shared_experts.gate_up_proj.weight.data[0] = 0
        block.shared_experts.down_proj.weight_scale.data *= 2.0**20  # so that the routed experts do not count

    def log():
        server = serve(checkpoint("glm4_moe"), "1,widen", runner=runner_with(ignore_the_outliers), **SHORT)
        server.start()
        return server.logged()

    monkeypatch.setattr(takeover, "random_tokens", with_outliers)
    assert "layer 1: moe_fusion" in log()
    monkeypatch.setattr(takeover, "stock_in_16_bits", mock.MagicMock())
    assert "is off the stock one" in log()


def test_the_self_check_catches_a_wrong_copy(monkeypatch):
    monkeypatch.setattr(widened_copy, "dequantize", lambda *arguments: weights.dequantize(*arguments).mul_(1.1))
    server = serve(checkpoint("glm4_moe"), "1,widen", **SHORT)
    server.start()
    assert "is off the stock one" in server.logged() and server.deployment.copied_bytes() == 0


def negated(server):
    return [(DOWN, -server.worker.model_runner.model.get_parameter(DOWN).data)]


def reload_in_kernel_format(server):
    reloader = server.worker if hasattr(server.worker, "reload_weights") else server.worker.model_runner
    reloader.reload_weights(weights_iterator=negated(server), is_checkpoint_format=False)


def reload_layer_by_layer(server):
    shared, tensors = server.block.shared_experts, load_file(f"{server.checkpoint.path}/model.safetensors")
    tensors[DOWN] = -tensors[DOWN]
    with set_current_vllm_config(server.config):
        layerwise.initialize_layerwise_reload(shared)
        server.worker.model_runner.model.load_weights(item for item in tensors.items() if "shared_experts" in item[0])
        layerwise.finalize_layerwise_reload(shared, server.config.model_config)


def negate_directly(model):
    model.get_parameter(DOWN).data.neg_()


class Trainer:
    """A worker extension. vLLM gives its methods to the worker's class."""

    def receive_weights(self):
        negate_directly(self.model_runner.model)


def step(server, tokens):
    server.worker.model_runner.execute_model(SimpleNamespace(total_num_scheduled_tokens=tokens))


def update_from_a_trainer(server):
    negate_directly(server.worker.model_runner.model)
    server.worker.finish_weight_update()


def apply_a_function(server):
    server.worker.apply_model(negate_directly)


def call_an_extension(server):
    server.worker.receive_weights()


def reach_through_the_wrapper(server):
    """The wrapper is what `collective_rpc` gives a function, and is an executor's `driver_worker`."""
    wrapper = WorkerWrapperBase()
    wrapper.worker = server.worker
    negate_directly(wrapper.model_runner.model)


def wake_and_then_write(server):
    server.worker.sleep(level=2)
    server.worker.wake_up()
    negate_directly(server.worker.model_runner.model)


def sleep_and_write_directly(server):
    """A level-2 sleep leaves anything in the weights. A copy in vLLM's pool would be lost too."""
    shared, (copy,) = server.block.shared_experts, server.deployment.copies
    kept = {name: tensor.clone() for name, tensor in shared.state_dict().items()}
    server.worker.sleep(level=2)
    with mock.patch.object(widened_copy, "dequantize", side_effect=AssertionError("the weights have no memory")):
        server.worker.wake_up(tags=["kv_cache"])
        step(server, 0)  # one that only reports a finished request
    for tensor in (*shared.state_dict().values(), *copy.weights):
        tensor.fill_(3)
    with mock.patch.object(widened_copy, "dequantize", side_effect=ValueError("it overflows")):
        server.worker.wake_up(tags=["weights"])
        step(server, 1)  # as an idle data-parallel rank runs
    shared.load_state_dict(kept | {"down_proj.weight": -kept["down_proj.weight"]})
    server.worker.wake_up(tags=["kv_cache"])


RELOADS = reload_in_kernel_format, reload_layer_by_layer, update_from_a_trainer
UPDATES = (
    *RELOADS,
    apply_a_function,
    call_an_extension,
    reach_through_the_wrapper,
    wake_and_then_write,
    sleep_and_write_directly,
)


@pytest.mark.parametrize("negate", UPDATES)
@pytest.mark.parametrize("is_model_code", [False, True], ids=["plugin", "model-code"])
def test_a_captured_graph_follows_the_weights(monkeypatch, negate, is_model_code):
    for name in ("sleep", "wake_up", "finish_weight_update", "_refresh_after_weight_update"):
        monkeypatch.setattr(NPUWorker, name, lambda *_, **__: None, raising=False)  # they need a device
    monkeypatch.setattr(NPUWorker, "receive_weights", Trainer.receive_weights, raising=False)
    model, graph, extended = checkpoint("glm4_moe"), device.Graph(), {"worker_extension_cls": f"{__name__}.Trainer"}
    server = example.serve(model, **extended) if is_model_code else serve(model, "1,widen", **extended)
    with device.capturing(graph):
        server(clear_tokens(model.block, 3))

    @torch.inference_mode()
    def replayed(steps=True):
        if steps:
            step(server, 3)
        graph.replay()
        return server.launches[0].tensors["ffn_res"].clone()

    before = replayed()
    negate(server)
    after = replayed(steps=negate not in RELOADS)
    with mock.patch.object(widened_copy, "dequantize", side_effect=AssertionError("nothing has changed")):
        replayed()
    graph.reset()
    assert before.any() and after.equal(-before)
