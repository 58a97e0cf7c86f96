import csv
import json
import re

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.data.writing import check_output, read_label_names, write_predictions
from labelfleet.workers.errors import UserError
from tests.data.helpers import answers

TAGS = [
    Predictions(["x/007.jpg"], [["C1", "C2"]], [[0.75, 0.5]]),
    Predictions(["b.png"], [[]], [[]]),
]
CLASSES = Predictions(["1", "2"], [["red", "-1"], ["NA", "3"]], [[0.5, 0.25]] * 2, ("hue", "size"))

awkward = st.text("=+-@';,|\"[]() \t\n\\aé", min_size=1, max_size=6).filter(
    lambda s: s == s.strip()
)
seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@seeded
@given(st.lists(st.tuples(awkward, st.lists(awkward, min_size=1, unique=True)), min_size=1))
def test_csv_runs_no_formula_and_reads_back_as_it_was(tmp_path, rows):
    ids, labels = map(list, zip(*rows, strict=True))
    path = tmp_path / "out.csv"
    write_predictions([Predictions(ids, labels, [[0.5] * len(row) for row in labels])], path)
    with path.open(newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert not any(re.search(r"(^|;)\s*[=+\-@]", cell) for cell in cells)
    data = read_dataset(path)
    assert (data.ids, answers(data.targets)) == (ids, [sorted(row) for row in labels])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_format_reads_back(tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    assert write_predictions(iter(TAGS), path) == 2
    data = read_dataset(path)
    assert (data.ids, answers(data.targets)) == (["x/007.jpg", "b.png"], [["C1", "C2"], []])
    write_predictions([CLASSES], path)
    assert answers(read_dataset(path).targets) == [["hue=red", "size=-1"], ["hue=NA", "size=3"]]


def test_the_written_forms(tmp_path, capsys):
    write_predictions(TAGS, None, names={"C1": "=Lung"})
    write_predictions([CLASSES], None)
    write_predictions(TAGS, None, imageclef=True, names={"C1": "Lung"})
    assert capsys.readouterr().out.splitlines() == [
        "id,labels,scores",
        "x/007.jpg,'=Lung;C2,0.75;0.5",
        "b.png,,",
        "id,hue,hue_probability,size,size_probability",
        "1,red,0.5,-1,0.25",
        "2,NA,0.5,3,0.25",
        "007\tC1;C2",
        "b\t",
    ]
    first = {"id": "x/007.jpg", "labels": ["C1", "C2"], "scores": [0.75, 0.5]}
    write_predictions(TAGS, tmp_path / "x.jsonl")
    assert json.loads((tmp_path / "x.jsonl").read_text().splitlines()[0]) == first
    write_predictions(TAGS, tmp_path / "x.parquet")
    assert parquet.read_table(tmp_path / "x.parquet").to_pylist()[0] == first


def test_a_failure_midway_leaves_the_old_file(tmp_path):
    path = tmp_path / "run.txt"
    path.write_text("old")
    with pytest.raises(UserError, match="'007' repeats"):
        write_predictions(TAGS + TAGS, path, imageclef=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["x.xlsx", "", "file/x.csv"])
def test_a_bad_place_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--out"):
        check_output(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.csv", 'CUI,Name\nC1,"Lung, left"\nC2,Rib\nC3,Rib\n'),
        ("names.csv", "C2,Rib\nC1,Lung, left\nC3,Rib\n"),
        ("names.txt", "C1\tLung, left\nC2\tRib\nC3\tRib\n"),
        ("names.json", '{"C1": "Lung, left", "C2": "Rib", "C3": "Rib"}'),
    ],
)
def test_label_names_stay_distinct(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    names = read_label_names(tmp_path / name)
    assert [names[key] for key in ("C1", "C2", "C3")] == ["Lung, left", "Rib (C2)", "Rib (C3)"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_only_earlier_predictions_are_replaced(tmp_path, suffix):
    path, labelled = tmp_path / f"a.{suffix}", pd.DataFrame({"id": ["a.jpg"], "labels": ["sky"]})
    for earlier in (TAGS, [CLASSES]):
        write_predictions(earlier, path)
        check_output(path)
    save = {
        "csv": lambda: labelled.to_csv(path, index=False),
        "jsonl": lambda: labelled.to_json(path, orient="records", lines=True),
        "parquet": lambda: labelled.to_parquet(path),
    }
    save[suffix]()
    with pytest.raises(UserError, match="--overwrite"):
        check_output(path)
    check_output(path, overwrite=True)
