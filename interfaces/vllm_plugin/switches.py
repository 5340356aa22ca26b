"""`PYPTO_MOE_VLLM`: which of our ops vLLM may use."""

import difflib
from enum import Enum

VARIABLE = "PYPTO_MOE_VLLM"

SEPARATE_OPS = ("gate", "select_experts", "ffn_shared_expert_quant")
OPS = ("moe_fusion", *SEPARATE_OPS, "fused_experts")
DEFAULT_OPS = ("moe_fusion", "ffn_shared_expert_quant")  # a launch of ours costs more than any single stock op
WIDEN = "widen"


class Widening(Enum):
    """Whether a W8A8 shared expert is served from a 16-bit copy."""

    NEVER = "never"
    TIMED = "timed"  # if it is narrow, and where the copy measures faster
    ALWAYS = "always"


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def measures(text: str) -> bool:
    """Whether our ops serve only the batches where they are timed faster than the stock ones."""
    return "auto" in _words(text)


def widening(text: str) -> Widening:
    if f"-{WIDEN}" in _words(text):
        return Widening.NEVER
    if measures(text):
        return Widening.TIMED
    return Widening.ALWAYS if WIDEN in _words(text) else Widening.NEVER


def parse(text: str) -> tuple[str, ...]:
    """The ops that a value such as `auto`, `gate,select_experts` or `1,fused_experts,-moe_fusion` turns on."""
    words = _words(text)
    if words in ([], ["0"], ["false"], ["off"]):
        return ()
    added: set[str] = set()
    removed: set[str] = set()
    for word in words:
        name = word.removeprefix("-")
        if word in ("auto", "1", "true", "on"):
            added.update(DEFAULT_OPS)
        elif name in OPS:
            (added if word == name else removed).add(name)
        elif name != WIDEN:
            hint = "".join(f" Did you mean {op}?" for op in difflib.get_close_matches(name, (*OPS, "auto", WIDEN), n=1))
            raise ValueError(
                f"{VARIABLE} must be 0, or a comma-separated list of auto or 1 (the default ops), op names and "
                f"{WIDEN}, the last two also after a minus, got {word!r}. The ops are {', '.join(OPS)}.{hint}"
            )
    return tuple(op for op in OPS if op in (added or DEFAULT_OPS) and op not in removed)
