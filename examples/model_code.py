"""Call `moe_fusion` from a module of your own. It runs on an NPU if there is one, and on the CPU otherwise."""

import torch

import pypto_moe

HIDDEN, EXPERTS, INTERMEDIATE = 5120, 160, 192  # GLM-4.5 on one of 8 tensor-parallel ranks


class RouterAndSharedExpert(torch.nn.Module):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.gate_weight = torch.randn(EXPERTS, HIDDEN, device=device) / HIDDEN**0.5
        self.bias = torch.randn(EXPERTS, device=device) / 10
        self.w13, self.w13_scale = self.prepare(torch.randn(HIDDEN, 2 * INTERMEDIATE, device=device) / HIDDEN**0.5)
        self.w2, self.w2_scale = self.prepare(torch.randn(INTERMEDIATE, HIDDEN, device=device) / INTERMEDIATE**0.5)

    @staticmethod
    def prepare(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Once, at load time. Weights are [in, out], the transpose of torch.nn.Linear's."""
        quantized, scale = pypto_moe.quantize_per_channel(weight)
        return pypto_moe.to_nz(quantized), scale

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return pypto_moe.moe_fusion(
            self.gate_weight,
            hidden_states,
            top_k=8,
            renormalize=True,
            topk_group=1,
            num_expert_group=1,
            e_score_bias=self.bias,
            w13=self.w13,
            w13_scale=self.w13_scale,
            w2=self.w2,
            w2_scale=self.w2_scale,
            routed_scaling_factor=2.5,
        )


if __name__ == "__main__":
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    tokens = torch.randn(4, HIDDEN, dtype=torch.bfloat16, device=device)
    weights, ids, shared = RouterAndSharedExpert(device)(tokens)
    print(f"experts of the first token: {ids[0].tolist()}, with weights that add up to {weights[0].sum():.2f}")
    print(f"shared expert: {list(shared.shape)} {shared.dtype}")
