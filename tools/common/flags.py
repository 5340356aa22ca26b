"""The flags that the commands share. Imports no torch, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from pypto_moe.tools.common.names import GROUPED_MATMUL, OP_NAMES, PRESET_CONFIGS, ROUTINGS, SCHEMES

OPS = ", ".join(OP_NAMES)
MODELS = f"A preset ({', '.join(PRESET_CONFIGS)}), a config.json, a hub id, or sizes such as {GROUPED_MATMUL}."

Op = Annotated[str, typer.Option(help=f"The op: {OPS}.")]
Model = Annotated[str | None, typer.Option(help=f"{MODELS} Default: glm-4.5.")]
Tp = Annotated[
    int | None,
    typer.Option(
        help="Tensor-parallel ranks that share each expert. Default: 8, but 1 for routed experts and moe_layer."
    ),
]
Ep = Annotated[
    int | None,
    typer.Option(
        help="Expert-parallel ranks. Default: 8 for fused_experts and moe_layer, but 1 if --tp is given. "
        "With more than 1, --tp cuts only the shared expert of moe_layer, as in vLLM."
    ),
]
Quant = Annotated[
    str,
    typer.Option(
        help=f"The weights' format. For fused_experts: {', '.join(SCHEMES)}. "
        "For the grouped matmul: w8a8, w4a8 (from repack_int4), "
        "w4a8-npu (torch_npu's layout). For a shared expert: w8a8, widened (W8A8 through dequantize), "
        "none (16-bit), mxfp8 (on a 950). For moe_layer: w8a8, none, widened (its shared expert only)."
    ),
]
Routing = Annotated[str, typer.Option(help=f"How tokens choose their routed experts: {', '.join(ROUTINGS)}.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Seed for the random routing.")]
Tokens = Annotated[str | None, typer.Option(help="Token counts, separated by commas.")]
GateDtype = Annotated[
    str | None,
    typer.Option(help="Type of the gate weight: fp32 or bf16. Default: as vLLM-Ascend holds it for the model."),
]
InputDtype = Annotated[
    str | None, typer.Option(help="Type of the hidden states. Default: bf16, and the weight's type for gate.")
]
Soc = Annotated[
    str | None,
    typer.Option(help="Model this chip on the CPU, even if there is an NPU: 910, 950, or a name such as 910B3."),
]
Cores = Annotated[
    int | None, typer.Option(min=1, max=64, help="Model a chip with this many cube cores, such as 20 for a 910B3.")
]
Device = Annotated[int | None, typer.Option(help="Index of the NPU. Default: TILE_FWK_DEVICE_ID, or 0.")]
Report = Annotated[Path | None, typer.Option(help="Write the results and all versions to this JSON file.")]
