"""Reports the cases that a back end leaves to the reference lowering."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from cntk_layers.kernels.rows.translation import UnsupportedError

_logger = logging.getLogger(__name__)


def log_fallback(operation: str, reason: object) -> None:
    _logger.info("%s falls back to XLA: %s", operation, reason)


@contextlib.contextmanager
def fall_back(operation: str) -> Iterator[None]:
    """Log and suppress `UnsupportedError`, so that execution continues with the reference lowering."""
    try:
        yield
    except UnsupportedError as reason:
        log_fallback(operation, reason)
