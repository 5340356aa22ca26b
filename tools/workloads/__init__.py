"""Workloads by op name."""

from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.decode import Gate, LogitsAndShared, MoeFusion, SelectExperts, SharedExpert
from pypto_moe.tools.workloads.layer import MoeLayer
from pypto_moe.tools.workloads.routed import FusedExperts, GroupedMatmul

WORKLOADS: dict[str, type[Workload]] = {
    kind.op: kind
    for kind in (Gate, SelectExperts, SharedExpert, MoeFusion, LogitsAndShared, FusedExperts, MoeLayer, GroupedMatmul)
}
