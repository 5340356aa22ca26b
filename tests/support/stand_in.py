"""Stands in for torch_npu, which does not import without CANN. PyPTO is never stood in for.

Each op is registered under its real schema, so torch itself rejects a call that the real op would.
"""

import contextlib
from types import SimpleNamespace

import torch

from pypto_moe.interfaces.cpu import host
from pypto_moe.interfaces.runtime import dispatch, npu
from support import stand_in_limits

# As in torch_npu 2.10.0.post4. test_device.py compares them with the wheel.
SCHEMAS = """
get_npu_format(Tensor self) -> int
npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, int? input_dtype=None) -> Tensor
npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, \
str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)
npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, int k_group=1, int group_count=1, \
int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, \
float eps=1e-20) -> (Tensor, Tensor, Tensor)
npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, \
Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, \
int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor
npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None, Tensor? bias=None, \
Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? shared_input=None, Tensor? logit=None, \
Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0, int? shared_input_offset=0, \
int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None, int? x_dtype=None, int? w_dtype=None, \
int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor
npu_swiglu(Tensor self, int dim=-1) -> Tensor
npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, \
Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False, \
int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None, int swiglu_mode=0, \
float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)
npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0, float \
bias=1.0, bool interleaved=True) -> Tensor
npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, int active_num=-1, \
int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0, bool \
expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, int? \
x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)
npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None, \
Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, Tensor? \
group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, Tensor[]? \
activation_quant_offset=None, int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, \
int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, \
int? per_token_scale_dtype=None) -> Tensor[]
npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, \
int[]? restore_shape=None) -> Tensor
npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32, \
int? scale_alg=0, float dst_type_max=0.0) -> (Tensor, Tensor)
""".strip().splitlines()

SCALAR_TYPES = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}
ND, NZ = 2, 29
E4M3, E8M0 = 24, 293  # torch's number for the first, and torch_npu's for the second
# As in torch_npu, a layout belongs to a storage, with the shape that it was made for. The values stay row-major here,
# for the interpreter, and `as_the_cube_reads` shows what the chip would make of them.
formats = {}  # storage address -> NPU format and the base's shape
alive = []


def _layout(tensor):
    storage, base = tensor.untyped_storage(), tensor if tensor._base is None else tensor._base
    shape = base.shape if base.nbytes == storage.nbytes() else (storage.nbytes() // tensor.element_size(),)
    return formats.get(storage.data_ptr(), (ND, shape))


def get_npu_format(self):
    return _layout(self)[0]


def npu_format_cast(self, acl_format, **_):
    """Converts the base of a view, and keeps the view's offset, shape and strides. A base of one axis stays ND."""
    layout, shape = _layout(self)
    if acl_format == layout or (acl_format == NZ and len(shape) < 2):
        return self
    storage = self.untyped_storage().clone()
    formats[storage.data_ptr()] = acl_format, shape
    alive.append(storage)  # so that no other tensor gets its address
    return self.new_empty(0).set_(storage, self.storage_offset(), self.shape, self.stride())


def as_the_cube_reads(weight):
    """The values that PyPTO gets from a weight's address, shape and format."""
    layout, shape = _layout(weight)
    memory, strip = weight.new_empty(0).set_(weight.untyped_storage()), 32 // weight.element_size()
    if layout == NZ:
        memory = memory.view(shape).unflatten(-1, (-1, strip)).transpose(-2, -3).flatten()
    found = memory[weight.storage_offset() :][: weight.numel()]
    if layout == NZ:
        found = found.view(*weight.shape[:-2], -1, weight.shape[-2], strip).transpose(-2, -3)
    return found.reshape(weight.shape)


def npu_dynamic_quant(input, **_):
    peak = input.float().abs().amax(-1)
    return (input.float() * (127 / peak[:, None])).round().to(torch.int8), peak / 127


def npu_dynamic_mx_quant(input, *, dst_type=296, scale_alg=0, **_):
    assert dst_type == E4M3
    blocks = input.float().unflatten(1, (-1, 2, 32))
    mantissa, exponent = blocks.abs().amax(-1).frexp()
    codes = torch.where(mantissa > 0, exponent + 118 + scale_alg * (mantissa > 0.875), 0).clamp(min=0)
    values = blocks.ldexp(127 - codes[..., None]).clamp(-448, 448)
    return values.flatten(1).to(torch.float8_e4m3fn), codes.to(torch.uint8)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, output_dtype=None, **options):
    dtype = SCALAR_TYPES[output_dtype]
    if x1.dtype == torch.float8_e4m3fn:
        assert options == {"group_sizes": [1, 1, 32], "scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
        left = x1.double().ldexp(pertoken_scale.flatten(1).repeat_interleave(32, 1).int() - 127)
        right = x2.double().ldexp(scale.mT.flatten(0, 1).repeat_interleave(32, 0).int() - 127)
        return (left @ right).to(dtype)
    # An int32 result is not scaled, and vLLM-Ascend passes an fp16 scale for one.
    assert (
        dtype == torch.int32
        or scale.dtype == torch.float32
        or (scale.dtype == torch.bfloat16 and dtype != torch.float16)
    )
    product = x1.double() @ x2.double()
    return (product if dtype == torch.int32 else product * scale * pertoken_scale[:, None]).to(dtype)


def npu_swiglu(self, dim=-1):
    gate, up = self.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(self.dtype)


def npu_clipped_swiglu(x, *, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    gate, up = x.float().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.float().chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + bias)).to(x.dtype)


def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    """Each slot's token, sorted by expert, and the row that each slot went to."""
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices[0].numel()], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, *_, restore_shape=None):
    rows = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return rows
    weighted = rows.float().unflatten(0, probs.shape) * probs[..., None]
    return weighted.where(probs[..., None] != 0, 0).sum(1).to(rows.dtype)


def npu_moe_init_routing_v2(x, ids, *, scale=None, active_expert_range, quant_mode=-1, expert_num, **_):
    first, end = active_expert_range
    if quant_mode == 1:
        x, scale = npu_dynamic_quant(x)
    local = (ids >= first) & (ids < end)
    keys = torch.where(local, ids, expert_num)
    rows, places = npu_moe_token_permute(x, keys)
    counts = ids[local].bincount(minlength=end)[first:]
    scales = None if scale is None else npu_moe_token_permute(scale, keys)[0]
    return rows, torch.where(local.flatten(), places, -1), counts, scales


def by_expert(tensors):
    """One tensor for all experts, or with balancing a list of one for each."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0]


def group_sizes(group_list, group_list_type):
    return group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))


def grouped_product(x, weight, counts, weight_scale=None, x_scale=None, bias=None):
    experts, x = torch.repeat_interleave(counts), x.float()
    if weight.dtype == torch.int32:  # eight signed nibbles, lowest first. The op takes 8 from x, and `bias` undoes it
        weight, x = ((weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32)) >> 28).flatten(-2), x - 8
    product = (x[: len(experts), None] @ weight[experts].float())[:, 0]
    if weight_scale is not None:
        if weight_scale.dtype == torch.int64:  # fp32 bits in the low half
            weight_scale = weight_scale.int().view(torch.float32)
        product = product * weight_scale.reshape(len(weight), -1)[experts]
        product = (product if bias is None else product + bias[experts]) * x_scale[: len(experts), None]
    return torch.nn.functional.pad(product, (0, 0, 0, len(x) - len(experts)))


def npu_grouped_matmul(
    x, weight, *, group_list, group_list_type=0, scale=None, per_token_scale=None, bias=None, output_dtype=None, **_
):
    factors = (tensors and by_expert(tensors) for tensors in (scale, per_token_scale, bias))
    product = grouped_product(x[0], by_expert(weight), group_sizes(group_list, group_list_type), *factors)
    return [product.to(SCALAR_TYPES.get(output_dtype, output_dtype) or x[0].dtype)]


def npu_dequant_swiglu_quant(
    x, *, weight_scale, activation_scale, group_index=None, activate_left=False, quant_mode=0, **_
):
    assert activate_left and quant_mode == 1 and weight_scale.dtype == torch.float32
    if x.shape[1] % 128:
        raise RuntimeError("npu_dequant_swiglu_quant takes a multiple of 64 columns for each half")
    if group_index is not None:
        weight_scale = weight_scale[torch.repeat_interleave(group_index)]
        weight_scale = torch.nn.functional.pad(weight_scale, (0, 0, 0, len(x) - len(weight_scale)))
    return npu_dynamic_quant(npu_swiglu(x * weight_scale * activation_scale[:, None]))


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0, **_
):
    assert bias is None or bias.dtype == x.dtype
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    rank = groups.topk(1 + group_select_mode).values.sum(-1).argsort(descending=True).argsort()
    ids = torch.where(rank[..., None] < k_group, groups, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


def npu_grouped_matmul_finalize_routing(
    x, w, group_list, *, scale, pertoken_scale, shared_input, logit, row_index, **_
):
    experts, depth, width = w.shape
    if get_npu_format(w) != NZ or depth % 16 or width % 32 or width < 256 or experts > 256 or len(shared_input) > 2048:
        raise RuntimeError(f"npu_grouped_matmul_finalize_routing refuses {list(w.shape)} in format {get_npu_format(w)}")
    w, out = as_the_cube_reads(w), shared_input.float()
    for row, expert in enumerate(torch.repeat_interleave(group_list)):
        out[row_index[row]] += x[row].float() @ w[expert].float() * scale[expert] * pertoken_scale[row] * logit[row]
    return out


_library = torch.library.Library("npu_stand_in", "DEF")
for _schema in SCHEMAS:
    _name = _library.define(_schema)
    _library.impl(_name, globals()[_name], "CompositeExplicitAutograd")

if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", "CPU"):  # an NPU has it
    _aten = torch.library.Library("aten", "IMPL")
    _aten.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")


class Graph(list):
    """Like an NPUGraph, it keeps launches with their addresses, and nothing that ran on the host."""

    def replay(self):
        for launch in self:
            host.interpret(launch)


class TorchNpu:
    float8_e8m0fnu = E8M0

    def __init__(self):
        formats.clear()
        alive.clear()
        self.current, self.is_capturing, self.outside_torch = [], False, 0
        event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda other: 0.5)
        self.npu = SimpleNamespace(
            NPUGraph=Graph,
            graph=self._capture_in,
            is_current_stream_capturing=lambda: self.is_capturing,
            current_device=lambda: self.current[-1] if self.current else 0,
            mem_get_info=lambda: (2**36 - self.outside_torch, 2**36),
            **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), lambda: 0),
            reset_peak_memory_stats=lambda: None,
            Event=lambda enable_timing: event,
            synchronize=lambda: None,
            get_soc_version=lambda: 220,
            get_device_properties=lambda index: SimpleNamespace(
                cube_core_num=28 if self.npu.get_soc_version() == 260 else 24
            ),
            device=self._make_current,
            config=SimpleNamespace(),
        )

    @contextlib.contextmanager
    def capturing(self):
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    @contextlib.contextmanager
    def _capture_in(self, graph):
        """Launches that `support.launcher` takes the place of go on to it."""
        with (
            self.capturing(),
            contextlib.nullcontext() if npu.holds(torch.empty(0)) else dispatch.intercept(graph.append),
        ):
            yield

    @contextlib.contextmanager
    def _make_current(self, index):
        self.current.append(index)
        try:
            yield
        finally:
            self.current.pop()

    def npu_format_cast(self, tensor, acl_format):
        """Unless internal formats are allowed, torch_npu gives ND for any of them."""
        allowed = getattr(self.npu.config, "allow_internal_format", False)
        return torch.ops.npu_stand_in.npu_format_cast(tensor, acl_format if allowed else ND)

    def __getattr__(self, name):
        if name == "npu_dynamic_mx_quant" and self.npu.get_soc_version() != 260:
            raise RuntimeError(f"{name} needs an Ascend 950")
        return stand_in_limits.enforcing(name, getattr(torch.ops.npu_stand_in, name))
