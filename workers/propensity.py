"""How likely a relevant label is to have been recorded (Jain et al., 2016)."""

import numpy as np


def propensities(counts: np.ndarray, rows: int, a: float, b: float) -> np.ndarray:
    """(labels,) in (0, 1], from each label's count among `rows` training rows."""
    c = max(np.log(max(rows, 1)) - 1, 0) * (b + 1) ** a
    return 1 / (1 + c * (counts + b) ** -a)
