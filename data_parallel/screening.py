"""Telling a faulty replica's numbers from a healthy one's."""

import math
import statistics
from collections.abc import Mapping

ABSURD = 1000  # Times the size of the others.


def faults_among(sizes: Mapping[int, float], floor: float) -> dict[int, str]:
    """By member. Nothing within `ABSURD` times the `floor` is absurd: the others may have had easy batches."""
    faults = {member: "NaN or infinity" for member, size in sizes.items() if not math.isfinite(size)}
    for member, size in sizes.items():
        others = [other for key, other in sizes.items() if key != member and math.isfinite(other)]
        usual = max(floor, statistics.median_high(others or [0]))
        if usual and member not in faults and size > ABSURD * usual:
            faults[member] = f"values {size / usual:.2g} times the usual size"
    return faults
