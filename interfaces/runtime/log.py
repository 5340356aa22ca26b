"""The package's logger."""

import functools
import logging

logger = logging.getLogger("pypto_moe")


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise repeat with each layer or each launch."""
    logger.warning("%s", message)
