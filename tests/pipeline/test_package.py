"""What is installed, and what a Python user first sees."""

import inspect
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import labelfleet
from labelfleet.workers.errors import Option, options_named
from tests.pipeline.made_up import tagged, write_table

ROOT = Path(__file__).parents[2]


def test_a_wheel_from_the_sdist_holds_every_file_under_one_name(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    expected = {f"labelfleet/{name}" for name in ("__init__.py", "__main__.py", "py.typed")}
    for folder in ("jobs", "orchestrator", "workers"):
        files = (f for f in (ROOT / folder).rglob("*.*") if f.parent.name != "__pycache__")
        expected |= {f"labelfleet/{file.relative_to(ROOT)}" for file in files}
    assert packed == expected
    data = write_table(tmp_path / "a.csv", *tagged(60))
    train = [sys.executable, "-m", "labelfleet", "train", data, "--out", "run", "--recipe", "ecc"]
    subprocess.run(train, cwd=tmp_path / "site", check=True)
    assert len(labelfleet.load(tmp_path / "site/run").predict(data)) == 60


def test_each_flag_is_a_keyword_and_a_misspelt_one_is_refused(tmp_path):
    keywords = set(inspect.signature(labelfleet.train).parameters)
    assert {"recipe", "overrides", "valid", "labels", "engine", "cache"} <= keywords
    with pytest.raises(TypeError, match="engin"):
        labelfleet.train("a.csv", tmp_path, engin="local")


def test_runs_and_results_print_briefly(tmp_path):
    data = write_table(tmp_path / "a.csv", *tagged(300))
    run = labelfleet.train(data, tmp_path / "run", recipe="fast")
    predictions = run.predict(data, 2)
    assert repr(run) == f"<Run {run.folder}: 8 labels, samples_f1 {run.metrics['samples_f1']:.3f}>"
    assert len(repr(predictions)) < 100 and len(repr(run.evaluate(data))) < 120
    frame = predictions.to_pandas()
    assert list(frame) == ["id", "labels", "scores"] and len(frame) == len(predictions) == 300
    assert list(frame["labels"]) == predictions.labels


def test_an_interface_renames_an_errors_option_and_leaves_the_users_text():
    with pytest.raises(labelfleet.UserError) as caught, options_named({"seed": "random_state"}):
        raise labelfleet.UserError(Option("seed"), " cannot be 'seed'.")
    assert str(caught.value) == "random_state cannot be 'seed'."
    assert caught.value.option == "random_state"
