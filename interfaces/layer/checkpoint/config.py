"""Reads a model's `config.json`."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pypto_moe.interfaces.layer.checkpoint.families import FAMILIES, PLAIN, SHARED_WIDTH, Family, Fields
from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.interfaces.ops import checks
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, ACTIVATIONS, Activation, Routing, usual_group_score

OTHER_NAMES = {
    "n_routed_experts": ("num_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "moe_topk", "moe_top_k", "moe_k"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "n_group": ("num_expert_group", "num_group"),
    "norm_topk_prob": ("moe_renormalize", "route_norm"),
    "scoring_func": ("score_function", "moe_router_activation_func"),
    "routed_scaling_factor": ("router_scaling_factor",),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "hidden_act": ("hidden_activation",),
    **{number: (f"activation_{number}",) for number in ACTIVATION_NUMBERS},
}
# Flags that stand for a field: that field, and its value for false and for true.
FLAGS = {
    "use_routing_bias": ("topk_method", "greedy", "noaux_tc"),
    "moe_router_enable_expert_bias": ("topk_method", "greedy", "noaux_tc"),
    "moe_router_use_sigmoid": ("scoring_func", "softmax", "sigmoid"),
}
GROUPS = ("n_group", "topk_group")
NOT_COMPUTED = {
    "swiglu_limits": "a SwiGLU limit for each layer",
    "swiglu_limits_shared": "a SwiGLU limit for each layer",
    "routed_expert_hidden_size": "routed experts that work on a projection of the hidden states",
    "zero_expert_num": "identity experts",
    "moe_apply_router_weight_on_input": "routing weights on the experts' input",
}
MAX_VOCABULARY = 1 << 31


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
    for flag, (name, *values) in FLAGS.items():
        if fields.get(flag) is not None and unified.get(name) is None:
            unified[name] = values[checks.flag(flag, fields[flag])]
    return unified


def _model_type(document: Fields) -> str:
    """A multimodal model's own type comes first, since its `text_config` often borrows another's."""
    outer, inner = (str(part.get("model_type")).removesuffix("_text") for part in (document, text_fields(document)))
    return outer if outer in FAMILIES else inner


def has_family(document: Fields) -> bool:
    """Whether `family_of` has a row for it."""
    return not text_fields(document).get("model_type") or _model_type(document) in FAMILIES


def family_of(document: Fields) -> Family:
    fields = text_fields(document)
    if not fields.get("model_type"):  # written by hand: it must give every size, and all that it says counts
        like = FAMILIES["glm4_moe" if "n_routed_experts" in fields else "qwen3_moe"]
        like = FAMILIES["qwen2_moe"] if fields.get(SHARED_WIDTH) else replace(like, gated_shared=False)
        defaults = PLAIN | like.fixed | like.defaults | {"vocab_size": None}
        return replace(like, sizes=(None,) * 4, defaults=defaults, fixed={})
    checks.one_of("model_type", model_type := _model_type(document), tuple(FAMILIES))
    family = FAMILIES[model_type]
    if family.fixed.get("topk_method") == "noaux_tc" and fields.get("topk_method") not in (None, "noaux_tc"):
        # transformers cannot load a router that has no bias. vLLM can, and obeys these fields.
        return replace(family, defaults=PLAIN | family.fixed | family.defaults, fixed={})
    return family


def _activation_name(hidden_act: Any, fields: Fields) -> str:
    names = {spelling: name for name, kind in ACTIVATIONS.items() for spelling in kind.in_configs}
    if fields["swiglu_beta"]:
        names["swigluoai"] = "swiglu"  # MiniMax's name for a SwiGLU with a limit, an alpha and a beta
    checks.one_of("hidden_act", hidden_act, names)
    return names[hidden_act]


def _as_the_model_reads(stated: Fields, family: Family) -> Fields:
    sizes = zip(("hidden_size", "n_routed_experts", "num_experts_per_tok", family.width), family.sizes, strict=True)
    defaults = dict(sizes) | family.defaults
    fields = PLAIN | family.fixed | {name: stated.get(name, default) for name, default in defaults.items()}
    fields["hidden_act"] = name = _activation_name(stated.get("hidden_act", "silu"), fields)
    # Every family knows SwiGLU, and its row says which numbers it reads. Any other activation brings its own.
    numbers = [number for number in ACTIVATION_NUMBERS if name != "swiglu" and number.startswith(f"{name}_")]
    return fields | {key: stated[key] for key in (*family.vllm_reads, *numbers) if stated.get(key) is not None}


def _ignored(stated: Fields, fields: Fields) -> Iterator[tuple[list[str], Fields]]:
    """The names of each setting that is stated and not read, and the fields that would obey it."""
    names = [name for name in PLAIN if name != "hidden_act" and stated.get(name) not in (None, fields[name])]
    for name in names:
        if name not in GROUPS:
            yield [name], fields | {name: stated[name]}
    if groups := {name: stated[name] for name in names if name in GROUPS}:
        method = "group_limited_greedy" if fields["topk_method"] == "greedy" else fields["topk_method"]
        yield list(groups), fields | groups | {"topk_method": method}


def _as_spelled(given: Fields, names: list[str]) -> str:
    spellings = [spelling for name in names for spelling in (name, *OTHER_NAMES.get(name, ()))]
    spellings += [flag for flag, (name, *_) in FLAGS.items() if name in names]
    return " and ".join(f"{key} = {given[key]!r}" for key in spellings if given.get(key) is not None)


def _count(fields: Fields, name: str, most: int, if_null: int | None = None, least: int = 1) -> int:
    if fields.get(name) is not None:
        return checks.integer(name, fields[name], least, most)
    if if_null is None:
        raise ValueError(f"{' or '.join((name, *OTHER_NAMES.get(name, ())))} is missing")
    return if_null


def _number(fields: Fields, name: str) -> float:
    return PLAIN[name] if fields[name] is None else checks.real(name, fields[name])


def _activation(fields: Fields) -> Activation:
    """Configs turn a limit off with 0 or with infinity too."""
    unset = [name for name, default in ACTIVATION_NUMBERS.items() if default is None and fields[name] in (0, math.inf)]
    numbers = {name: _number(fields, name) for name in ACTIVATION_NUMBERS if name not in unset}
    return Activation(name=fields["hidden_act"], **numbers)


def _routes_by_token_id(fields: Fields, kinds: object, layer: int) -> bool:
    if isinstance(kinds, list):
        return kinds[layer : layer + 1] == ["hash_moe"]
    return layer < _count(fields, "num_hash_layers", 1 << 16, if_null=0, least=0)


def _config(fields: Fields, given: Fields, family: Family, layer: int | None) -> MoEConfig:
    checks.one_of("topk_method", fields["topk_method"], ("noaux_tc", "group_limited_greedy", "greedy"))

    experts = _count(fields, "n_routed_experts", checks.MAX_EXPERTS)
    grouped = fields["topk_method"] != "greedy" and given.get("use_grouped_topk", True)
    groups = _count(fields, "n_group", experts, if_null=1) if grouped else 1
    if experts % groups:
        raise ValueError(f"n_group must divide the {experts} experts, got {groups}")
    kept_groups = _count(fields, "topk_group", groups) if groups > 1 else 1
    hashed = layer is not None and _routes_by_token_id(fields, given.get("mlp_layer_types"), layer)

    width = _count(fields, family.width, checks.MAX_WIDTH)
    shared = _count(fields, "n_shared_experts", experts, if_null=0, least=0)
    shared_width = _count(fields, SHARED_WIDTH, checks.MAX_WIDTH, if_null=width * shared, least=0)
    if SHARED_WIDTH in family.vllm_reads or family.defaults.get(SHARED_WIDTH):  # the width alone says if there is one
        shared = int(shared_width > 0)
    has_bias, renormalize = fields["topk_method"] == "noaux_tc" and not hashed, fields["norm_topk_prob"]
    routing = Routing(
        top_k=_count(fields, "num_experts_per_tok", experts // groups * kept_groups),
        scoring=fields["scoring_func"],
        renormalize=renormalize is not None and checks.flag("norm_topk_prob", renormalize),
        groups=groups,
        kept_groups=kept_groups,
        group_score=usual_group_score(has_bias and kept_groups < groups),
        factor=_number(fields, "routed_scaling_factor"),
    )
    return MoEConfig(
        hidden=_count(fields, "hidden_size", checks.MAX_WIDTH),
        experts=experts,
        intermediate=width,
        routing=routing,
        has_bias=has_bias,
        hash_vocabulary=_count(fields, "vocab_size", MAX_VOCABULARY) if hashed else 0,
        activation=_activation(fields),
        shared_experts=shared,
        shared_intermediate=None if shared_width in (0, width * shared) else shared_width,
        shared_activation=_activation(fields | family.shared_numbers),
        gated_shared=family.gated_shared and shared > 0,
    )


def _effect(config: MoEConfig) -> MoEConfig:
    """Groups that are all kept change nothing."""
    ungrouped = replace(config.routing, groups=1, kept_groups=1, group_score="max")
    return replace(config, routing=ungrouped) if config.routing.groups == config.routing.kept_groups else config


def moe_config(document: Fields, layer: int | None = None) -> MoEConfig:
    """With no `layer`, it describes those layers that route by score."""
    given, family = text_fields(document), family_of(document)
    for name, what in NOT_COMPUTED.items():
        values = given[name] if isinstance(given.get(name), list) else [given.get(name)]
        if any(value and value != math.inf for value in values):
            raise ValueError(f"{name} = {given[name]} asks for {what}, which pypto-moe does not compute")
    stated = _under_one_name(given)
    fields = _as_the_model_reads(stated, family)
    config = _config(fields, given, family, layer)
    for names, obeying in _ignored(stated, fields):
        with contextlib.suppress(TypeError, ValueError):  # what cannot be obeyed is refused too
            if _effect(_config(obeying, given, family, layer)) == _effect(config):
                continue
        raise ValueError(
            f"{_as_spelled(given, names)} would change the result, but neither transformers nor vLLM reads that for a "
            f"{given['model_type']} model. Remove it to get what they compute, or remove model_type to have it count."
        )
    return config


def read_config(path: Path, layer: int | None = None) -> MoEConfig:
    """`path` is a `config.json` or the folder that holds it."""
    file = path / "config.json" if path.is_dir() else path
    document = read_json(file)
    try:
        return moe_config(document, layer)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None
