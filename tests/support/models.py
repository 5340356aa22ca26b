"""A short way to write a `MoEConfig`: the fields of its routing and activation stand beside its own."""

from dataclasses import fields, replace

from pypto_moe.interfaces.model.config import MoEConfig
from pypto_moe.kernels.specs import ACTIVATION_NUMBERS, Activation, Routing, usual_group_score


def changed(model, **changes):
    routing = {field.name: changes.pop(field.name) for field in fields(Routing) if field.name in changes}
    if "has_bias" in changes:
        routing.setdefault("group_score", usual_group_score(changes["has_bias"]))
    numbers = {name: changes.pop(name) for name in ACTIVATION_NUMBERS if name in changes}
    parts = {name: replace(getattr(model, name), **numbers) for name in ("activation", "shared_activation")}
    if "activation" in changes:
        parts = dict.fromkeys(parts, Activation(name=changes.pop("activation")))
    return replace(model, routing=replace(model.routing, **routing), **parts, **changes)


def model_of(hidden, experts, top_k, intermediate, **changes):
    plain = MoEConfig(hidden=hidden, experts=experts, intermediate=intermediate, routing=Routing(top_k=top_k))
    return changed(plain, **{"has_bias": True} | changes)
