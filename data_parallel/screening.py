"""Screening: telling a faulty replica's update from a healthy one's."""

import math
import statistics
from collections.abc import Mapping

_IMPLAUSIBLE = 1000  # Times the usual size.


def faults_among(sizes: Mapping[int, float], usual_size: float) -> dict[int, str]:
    """Given the size of each member's update, describe what is wrong with those that are unusable.

    An update is rejected when it is not finite, or is both 1,000 times larger than the others' and 1,000 times larger
    than `usual_size`. The second condition is needed because the others may have had easy batches.
    """
    faults = {member: "NaN or infinity" for member, size in sizes.items() if not math.isfinite(size)}
    for member, size in sizes.items():
        others = [other for key, other in sizes.items() if key != member and math.isfinite(other)]
        reference = max(usual_size, statistics.median_high(others or [0]))
        if reference and member not in faults and size > _IMPLAUSIBLE * reference:
            faults[member] = f"values {size / reference:.2g} times the usual size"
    return faults
