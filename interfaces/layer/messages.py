"""Messages about a model, which would otherwise repeat for each of its layers or tensors."""

import functools
import logging

logger = logging.getLogger("pypto_moe")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
