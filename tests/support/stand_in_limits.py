"""The arguments that torch_npu's ops refuse, beyond their schemas. The rules are from the docs in its wheel."""

import torch

HALF = (torch.float16, torch.bfloat16)


def npu_dynamic_quant(input, **_):
    yield "fp16 or bf16 with at least two axes", input.dtype in HALF and input.dim() > 1


def npu_swiglu(self, dim=-1):
    yield "fp32, fp16 or bf16", self.dtype in (torch.float32, *HALF)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, **_):
    yield "no empty tensor", x1.numel() and x2.numel() and scale.numel()
    yield "x1 and x2 of one quantised type", x1.dtype == x2.dtype and x1.dtype in (torch.int8, torch.float8_e4m3fn)
    if x1.dtype == torch.int8:
        yield "a scale [1] or [n]", scale.shape in ((1,), x2.shape[-1:])
        if pertoken_scale is not None:
            yield (
                "an fp32 pertoken_scale [m]",
                (pertoken_scale.dtype, *pertoken_scale.shape) == (torch.float32, len(x1)),
            )


def npu_dequant_swiglu_quant(x, *, weight_scale=None, activation_scale=None, **_):
    yield "an int32 or bf16 matrix", x.dtype in (torch.int32, torch.bfloat16) and x.dim() == 2
    types = [getattr(scale, "dtype", None) for scale in (weight_scale, activation_scale)]
    yield "two fp32 scales with int32, and else none", types == [torch.float32 if x.dtype == torch.int32 else None] * 2


def npu_moe_gating_top_k(x, k, *, bias=None, k_group=1, group_count=1, renorm=0, **_):
    yield "a matrix of fp32, fp16 or bf16", x.dtype in (torch.float32, *HALF) and x.dim() == 2
    yield "a bias [experts] of the type of x", bias is None or (bias.dtype, *bias.shape) == (x.dtype, x.shape[1])
    yield "k_group from 1 to group_count", 1 <= k_group <= group_count
    size, rest = divmod(x.shape[1], group_count)
    yield "equal groups of more than 2 experts", size > 2 and not rest
    yield "at most 2048 experts, with each group rounded up to 32", -(-size // 32) * 32 * group_count <= 2048
    yield "k from 1 to the experts of the kept groups", 1 <= k <= size * k_group
    yield "only renorm=0", renorm == 0


RULES = {
    rules.__name__: rules
    for rules in (npu_dynamic_quant, npu_swiglu, npu_quant_matmul, npu_dequant_swiglu_quant, npu_moe_gating_top_k)
}


def enforcing(name, op):
    """`op`, which now raises where the torch_npu op of this name does."""

    def checked(*arguments, **keywords):
        for wanted, is_met in RULES[name](*arguments, **keywords):
            if not is_met:
                raise RuntimeError(f"{name} takes {wanted}")
        return op(*arguments, **keywords)

    return checked if name in RULES else op
