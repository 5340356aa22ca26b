"""Wording that the loaders' messages share."""

KEEPING_16_BITS = "To keep 16 bits, pass quant=None (--quant none)."


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
