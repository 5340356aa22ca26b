"""A workload for each option of the newer models. The first few together have every option."""

import torch

from pypto_moe.tools.workloads import FusedExperts, MoeFusion, SelectExperts, SharedExpert
from pypto_moe.tools.workloads.decode import LogitsAndShared
from support.models import changed, model_of

BF16, FP16 = torch.bfloat16, torch.float16
PLAIN = model_of(hidden=256, experts=24, top_k=6, intermediate=96, factor=1.5)
LIMITED = changed(PLAIN, swiglu_limit=0.7, swiglu_alpha=1.702, swiglu_beta=1.0)
HASHED = changed(PLAIN, scoring="sqrtsoftplus", hash_vocabulary=1000)
GATED = changed(LIMITED, gated_shared=True)
SITU = changed(changed(PLAIN, activation="situ"), situ_beta=0.8, situ_linear_beta=1.5)
ROUTED = changed(LIMITED, experts=4, top_k=2)

TOGETHER = {
    "16-bit-gated": MoeFusion(GATED, 19, gate_dtype=BF16, quant="none", transposed=True, gives_logits=True),
    "hashed-unshared": MoeFusion(changed(HASHED, shared_experts=0), 19),
    "routed-in-place": FusedExperts(ROUTED, 7, quant="none", transposed=True),
}
APART = {
    "sqrtsoftplus": SelectExperts(changed(PLAIN, scoring="sqrtsoftplus", groups=4, kept_groups=2), 5),
    "hashed-int64": SelectExperts(HASHED, 3),
    "hashed-int32": SelectExperts(HASHED, 35, index_dtype=torch.int32),
    "hashed-shared": MoeFusion(HASHED, 67, gives_logits=True),
    "logits-of-groups": MoeFusion(changed(PLAIN, groups=4, kept_groups=2), 35, gives_logits=True),
    "no-top-k": LogitsAndShared(GATED, 35, gate_dtype=BF16),
    "no-top-k-fp16": LogitsAndShared(PLAIN, 3, dtype=FP16, gate_dtype=FP16, quant="none"),
    "logits-alone": LogitsAndShared(changed(PLAIN, shared_experts=0), 19, gate_dtype=BF16),
    "w8a8-gated": SharedExpert(GATED, 19),
    "w8a8-gated-one-token": MoeFusion(GATED, 1),
    "16-bit": SharedExpert(changed(PLAIN, intermediate=88), 3, quant="none"),
    "fp16-in-place": SharedExpert(
        changed(GATED, hidden=200, intermediate=24), 5, dtype=FP16, quant="none", transposed=True
    ),
    "situ": MoeFusion(SITU, 19),
    "situ-routed": FusedExperts(changed(SITU, experts=4, top_k=2, situ_linear_beta=None), 2, quant="none"),
    "routed-limited": FusedExperts(ROUTED, 7),
    "decode-in-place": FusedExperts(ROUTED, 2, dtype=FP16, quant="none", transposed=True),
}
EVERY = TOGETHER | APART
