"""Kubernetes' amounts, such as "500m" and "16Gi"."""

import re
from fractions import Fraction

MIB = 2**20
_FACTORS = {
    **{prefix: Fraction(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{prefix}i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}


def amount(text: str) -> Fraction:
    """Exact, so that a quota with room for just one more pilot shows it. Invalid text gives 0."""
    match = re.fullmatch(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)([a-zA-Z]*)", text)
    return Fraction(match[1]) * _FACTORS.get(match[2], 0) if match else Fraction(0)
