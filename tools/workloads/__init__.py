"""Workloads by op name."""

from pypto_moe.tools.workloads.base import Workload
from pypto_moe.tools.workloads.decode import Gate, MoeFusion, SelectExperts, SharedExpert

WORKLOADS: dict[str, type[Workload]] = {kind.op: kind for kind in (Gate, SelectExperts, SharedExpert, MoeFusion)}
