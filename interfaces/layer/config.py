"""Reads a model's `config.json`."""

import json
import math
from pathlib import Path

from pypto_moe.interfaces import checks
from pypto_moe.interfaces.layer.families import FAMILIES, Family, Fields
from pypto_moe.interfaces.model_config import MoEConfig

OTHER_NAMES = {
    "n_routed_experts": ("num_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "moe_topk", "moe_top_k", "moe_k"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "n_group": ("num_expert_group", "num_group"),
    "norm_topk_prob": ("moe_renormalize",),
    "scoring_func": ("score_function", "moe_router_activation_func"),
    "hidden_act": ("hidden_activation",),
}
NOT_COMPUTED = {
    "swiglu_limit": "a SwiGLU limit",
    "swiglu_limits": "a SwiGLU limit",
    "swiglu_limits_shared": "a SwiGLU limit",
    "swiglu_alpha": "a scaled SwiGLU",
    "shared_expert_intermediate_size": "a gated shared expert",
    "zero_expert_num": "identity experts",
    "num_hash_layers": "routing by token id",
    "moe_apply_router_weight_on_input": "routing weights on the experts' input",
}


def read_json(path: Path) -> Fields:
    """A JSON object, in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(document).__name__}")
    return document


def text_fields(document: Fields) -> Fields:
    """A multimodal model keeps its language model's fields in `text_config`."""
    nested = document.get("text_config")
    if not isinstance(nested, dict):
        return document
    return document | {name: value for name, value in nested.items() if value is not None or name not in document}


def _under_one_name(fields: Fields) -> Fields:
    unified = dict(fields)
    for name, others in OTHER_NAMES.items():
        given = {key: fields[key] for key in (name, *others) if fields.get(key) is not None}
        if given:
            unified[name], *rest = given.values()
            if any(value != unified[name] for value in rest):
                raise ValueError(f"these fields mean the same and must agree, got {given}")
    return unified


def family_of(document: Fields) -> Family:
    fields = text_fields(document)
    if not (model_type := fields.get("model_type")):
        return FAMILIES["glm4_moe" if "n_routed_experts" in fields else "qwen3_moe"]
    checks.one_of("model_type", model_type, tuple(FAMILIES))
    return FAMILIES[model_type]


def _count(fields: Fields, name: str, most: int, if_null: int | None = None, least: int = 1) -> int:
    if fields.get(name) is not None:
        return checks.integer(name, fields[name], least, most)
    if if_null is None:
        raise ValueError(f"{' or '.join((name, *OTHER_NAMES.get(name, ())))} is missing")
    return if_null


def moe_config(document: Fields) -> MoEConfig:
    given = text_fields(document)
    for name, what in NOT_COMPUTED.items():
        values = given[name] if isinstance(given.get(name), list) else [given.get(name)]
        if any(value and value != math.inf for value in values):
            raise ValueError(f"{name} = {given[name]} asks for {what}, which pypto-moe does not compute")
    fields = _under_one_name(given)
    experts = _count(fields, "n_routed_experts", checks.MAX_EXPERTS)
    fields = family_of(given).defaults | fields
    checks.one_of("hidden_act", fields.get("hidden_act", "silu"), ("silu", "swish"))
    checks.one_of("scoring_func", fields["scoring_func"], ("sigmoid", "softmax"))
    checks.one_of("topk_method", fields["topk_method"], ("noaux_tc", "group_limited_greedy", "greedy"))

    grouped = fields["topk_method"] != "greedy" and fields.get("use_grouped_topk", True)
    groups = _count(fields, "n_group", experts, if_null=1) if grouped else 1
    if experts % groups:
        raise ValueError(f"n_group must divide the {experts} experts, got {groups}")
    kept_groups = _count(fields, "topk_group", groups) if groups > 1 else 1
    factor, renormalize = fields.get("routed_scaling_factor"), fields["norm_topk_prob"]
    return MoEConfig(
        hidden=_count(fields, "hidden_size", checks.MAX_WIDTH),
        experts=experts,
        top_k=_count(fields, "num_experts_per_tok", experts // groups * kept_groups),
        intermediate=_count(fields, "moe_intermediate_size", checks.MAX_WIDTH),
        shared_experts=_count(fields, "n_shared_experts", experts, if_null=0, least=0),
        groups=groups,
        kept_groups=kept_groups,
        scoring=fields["scoring_func"],
        has_bias=fields["topk_method"] == "noaux_tc",
        renormalize=renormalize is not None and checks.flag("norm_topk_prob", renormalize),
        factor=1.0 if factor is None else checks.real("routed_scaling_factor", factor),
    )


def read_config(path: Path) -> MoEConfig:
    """`path` is a `config.json` or the folder that holds it."""
    file = path / "config.json" if path.is_dir() else path
    document = read_json(file)
    try:
        return moe_config(document)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None
