import csv
import json
import subprocess
import sys

import pytest

from labelfleet import load
from tests.pipeline.made_up import rows_of
from tests.pipeline.test_stored_runs import STORED


def labelfleet(*arguments):
    command = [sys.executable, "-m", "labelfleet", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_train_evaluate_predict_and_cache(pictures, tiny, tmp_path):
    test = pictures.parent / "test.csv"
    sets = [part for key, value in tiny.items() for part in ("--set", f"{key}={value}")]
    trained = labelfleet("train", pictures, "--out", tmp_path / "run", *sets, "--json")
    assert json.loads(trained.stdout)["rows"] == 90 and "on cpu" in trained.stderr.replace(
        "cuda", "cpu"
    )
    assert trained.stderr.splitlines()[-1].startswith(("Training", "Wrote"))
    figures = labelfleet("evaluate", tmp_path / "run", test, "--json")
    assert json.loads(figures.stdout)["auroc"] > 0.6
    labelfleet("predict", tmp_path / "run", test, "--out", tmp_path / "a.csv")
    with open(tmp_path / "a.csv") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "labels", "scores"]
    assert [row[0] for row in rows] == [f"test/{number}.png" for number in range(30)]
    predicted = [set(filter(None, row[1].split(";"))) for row in rows]
    assert predicted == list(map(set, load(tmp_path / "run").predict(test).labels))
    truth = [set(tags.split(";")) for _, tags in rows_of(test)]
    f1 = [2 * len(a & b) / (len(a) + len(b)) for a, b in zip(predicted, truth, strict=True)]
    assert sum(f1) / 30 == pytest.approx(json.loads(figures.stdout)["samples_f1"])
    assert sum(f1) / 30 > 0.45
    assert json.loads(labelfleet("cache", "--json").stdout)["entries"][0]["images"] == 120
    assert json.loads(labelfleet("cache", "--clear", "--json").stdout)["entries"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "none.csv", "--out", "{out}"], "none.csv"),
        (["train", "{data}", "--out", "{out}", "--recipe", "bset"], "best, default"),
        (["train", "{data}", "--out", "{out}", "--engine", "spark"], "ray or local"),
        (["predict", "{out}", "{data}"], "not a finished run"),
        (["predict", "{run}", "{data}", "--out", "{data}"], "also the input"),
    ],
)
def test_a_mistake_exits_2_with_one_line(arguments, message, pictures, tmp_path):
    places = {"out": tmp_path / "run", "data": pictures, "run": STORED / "chains"}
    result = labelfleet(*(part.format(**places) for part in arguments))
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_help_imports_no_heavy_library():
    code = "import sys, labelfleet.jobs.cli\n"
    code += "print({'numpy', 'torch', 'ray', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
