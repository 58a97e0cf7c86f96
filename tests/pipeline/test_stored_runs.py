"""Run folders that a release wrote must open in every later one. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pytest

from orchestrator import load

STORED = Path(__file__).parent / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_of_format_1_predicts_as_it_did(name):
    run, rows = load(STORED / name), STORED / "new.csv"
    scores = run.predict_proba(rows)
    assert np.hstack(scores).ravel() == pytest.approx(EXPECTED[name]["scores"], abs=1e-3)
    assert run.predict(rows).labels == EXPECTED[name]["labels"]
