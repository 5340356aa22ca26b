"""Warnings about a model, which would otherwise repeat for each of its layers."""

import functools
import logging

logger = logging.getLogger("pypto_moe")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
