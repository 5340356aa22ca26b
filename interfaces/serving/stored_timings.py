"""Keeps timings in the cache, under a stamp of all that they depend on, so that a restart need not measure again."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pypto_moe.interfaces.runtime import environment, files, npu, tilings
from pypto_moe.interfaces.runtime.log import logger
from pypto_moe.interfaces.serving.choices import EAGER, REPLAY, Timings
from pypto_moe.kernels.tiling.problem import MAX_TOKENS

FORMAT = 1
# Not all of HCCL's variables: some hold an address that changes with each start.
VARIABLES = ("HCCL_BUFFSIZE", "HCCL_OP_EXPANSION_MODE", "PYPTO_LAUNCH_", "TASK_QUEUE_ENABLE")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def stamp(engine: dict[str, Any], kind: str, sizes: dict[str, list[int]]) -> dict[str, Any]:
    """Of this rank. `engine` has those of the engine's versions and settings that a layer's time depends on."""
    return {
        "versions": environment.versions(),
        "sources": environment.sources(),
        "soc": npu.backend().npu.get_soc_version(),
        "tilings": digest([list(table.values()) for _, table in tilings.tables()]),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)},
        "engine": engine,
        "kind": kind,
        "sizes": sizes,
    }


def path_for(digests: Sequence[str]) -> Path:
    """From the digest of each rank's stamp, so that a change on one node has all of them measure again."""
    return files.cache_path() / "vllm-timings" / f"{digest(digests)}.json"


def _time(stored: Any) -> float:
    if isinstance(stored, bool) or not 0 < stored < math.inf:
        raise ValueError(f"{stored} is no time")
    return float(stored)


def _size(stored: str) -> int:
    if not 0 < int(stored) <= MAX_TOKENS:
        raise ValueError(f"{stored} is no size")
    return int(stored)


def load(path: Path, sizes: dict[str, list[int]] | None, ways: Sequence[str]) -> Timings | None:
    """None unless the file holds all of these timings, in our format. Without `sizes`, it gives those that it has."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            return None
        stored = record["timings"]
        sizes = sizes or {how: [_size(n) for n in stored[how]] for how in (REPLAY, EAGER)}
        return {how: {n: {way: _time(stored[how][str(n)][way]) for way in ways} for n in sizes[how]} for how in sizes}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(path: Path, stamp: dict[str, Any], timings: Timings) -> None:
    record = {"format": FORMAT, "stamp": stamp, "timings": timings}
    try:
        files.write_atomically(path, json.dumps(record, indent=1, default=str).encode())
    except OSError as error:
        logger.warning("pypto-moe cannot store its timings in %s (%s). %s", path, error.strerror, files.MEND_CACHE)
