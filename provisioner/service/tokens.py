"""When a set of tokens stops working."""

import math
from collections.abc import Iterable

from provisioner.pool.access import expiry


def latest_expiry(tokens: Iterable[str]) -> float | None:
    """None if there is no token, or if one never expires."""
    latest = max((expiry(token) or math.inf for token in tokens), default=math.inf)
    return latest if latest < math.inf else None
