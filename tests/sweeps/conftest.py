import csv

import numpy as np
import pytest


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Three tags that follow the signs of three of five features."""
    x = np.random.default_rng(0).normal(size=(240, 5))
    file = tmp_path_factory.mktemp("table") / "data.csv"
    with file.open("w", newline="") as opened:
        rows = ([*row, ";".join(np.array(["a", "b", "c"])[row[:3] > 0])] for row in x)
        csv.writer(opened).writerows([["v", "w", "x", "y", "z", "labels"], *rows])
    return file
