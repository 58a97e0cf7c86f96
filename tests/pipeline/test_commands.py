import ast
import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def labelfleet(*arguments):
    command = [sys.executable, "-m", "jobs", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_train_evaluate_predict_and_cache(pictures, tiny, tmp_path):
    sets = [part for key, value in tiny.items() for part in ("--set", f"{key}={value}")]
    trained = labelfleet("train", pictures, "--out", tmp_path / "run", *sets, "--json")
    assert json.loads(trained.stdout)["rows"] == 90 and "on cpu" in trained.stderr.replace(
        "cuda", "cpu"
    )
    figures = labelfleet("evaluate", tmp_path / "run", pictures.parent / "test.csv", "--json")
    assert json.loads(figures.stdout)["auroc"] > 0.6
    labelfleet(
        "predict", tmp_path / "run", pictures.parent / "test.csv", "--out", tmp_path / "a.csv"
    )
    with open(tmp_path / "a.csv") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "labels", "scores"]
    assert [row[0] for row in rows] == [f"test/{number}.png" for number in range(30)]
    assert json.loads(labelfleet("cache", "--json").stdout)["entries"][0]["images"] == 120
    assert json.loads(labelfleet("cache", "--clear", "--json").stdout)["entries"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "none.csv", "--out", "{out}"], "none.csv"),
        (["train", "{data}", "--out", "{out}", "--recipe", "bset"], "best, default"),
        (["train", "{data}", "--out", "{out}", "--engine", "spark"], "ray or local"),
        (["predict", "{out}", "{data}"], "not a finished run"),
        (["predict", "{out}", "{data}", "--out", "{data}"], "also the input"),
    ],
)
def test_a_mistake_exits_2_with_one_line(arguments, message, pictures, tmp_path):
    result = labelfleet(*(part.format(out=tmp_path / "run", data=pictures) for part in arguments))
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_help_imports_no_heavy_library():
    code = "import sys, jobs.cli; print({'numpy', 'torch', 'ray', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("workers", {"orchestrator", "jobs", "ray", "pydantic"}), ("orchestrator", {"jobs"})],
)
def test_imports_go_one_way(package, forbidden):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert "numpy" in imported and not imported & forbidden
