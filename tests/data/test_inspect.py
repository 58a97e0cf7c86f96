import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats.contingency import association, crosstab

from labelfleet.jobs.inspect import inspect
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.summary import summarize
from tests.data.helpers import read, save_image

# Rows, labels and assignments, counted with other readers.
PUBLISHED = {
    "imageclef2019_run.tsv": (200, 67, 791),
    "imageclef2023_valid_labels.csv": (199, 291, 789),
    "rocov2_test_concepts.csv": (20, 35, 50),
    "roco_cuis.txt": (200, 689, 1772),
    "planet_train_v2.csv": (199, 17, 563),
    "nih_Data_Entry_2017_v2020.csv": (199, 15, 318),
    "roboflow/_classes.csv": (199, 5, 576),
    "mlrsnet_airplane.csv": (199, 60, 799),
    "chexpert_labeler_labeled_reports.csv": (4, 14, 6),
    "coco_instances_train2017_small.json": (16, 80, 88),
    "libsvm_yeast_test.txt": (200, 13, 858),
    "meka_Music_C6.arff": (592, 6, 1107),
    "meka_Music-test_Cneg6.arff": (101, 6, 196),
    "meka_Music_missing_classes.arff": (592, 6, 0),
    "mulan_dense/flags-train.arff": (129, 7, 441),
    "mulan_sparse/medical-train.arff": (333, 45, 418),
}


@pytest.mark.skipif("LABELFLEET_DATA" not in os.environ, reason="LABELFLEET_DATA is not set")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_give_their_counts(name, capsys):
    inspect(str(Path(os.environ["LABELFLEET_DATA"], "formats", name)), DataOptions(), as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["labels"], summary["assignments"]) == PUBLISHED[name]


def test_missing_and_duplicate_images_are_shown(tmp_path, capsys):
    for name, shade in [("a.bmp", 1), ("b.bmp", 2), ("c.bmp", 1)]:
        save_image(tmp_path / name, shade)
    data = read(tmp_path, "image,labels\na.bmp,x;\x1b[2J\nb.bmp,x\nc.bmp,\nd.bmp,x\n")
    summary = summarize(data)
    assert summary["images"]["missing_examples"] == ["d.bmp"]
    assert summary["images"]["duplicate_examples"] == [["a.bmp", "c.bmp"]]
    assert summary["long_tail"] == {"0": 0, "1": 1, "2-9": 1, "10-99": 0, "100+": 0}
    inspect(data.source, DataOptions())
    shown = capsys.readouterr().out
    assert "a.bmp = c.bmp" in shown and "1.00 a row" in shown and "\x1b" not in shown


@pytest.mark.parametrize("classes", [2, 4])
def test_dependence_agrees_with_numpy_and_scipy(tmp_path, classes):
    random = np.random.default_rng(0)
    codes = random.integers(0, classes, (200, 3))
    codes[:120, 2] = codes[:120, 0]
    cells = codes.astype(str)
    cells[:10, 0] = cells[-20:, 2] = ""
    lines = [f"{n}.jpg,{','.join(row)}\n" for n, row in enumerate(cells)]
    best = summarize(read(tmp_path, "image,a,b,c\n" + "".join(lines)))["dependent_pairs"][0]
    first, second = codes[10:-20, 0], codes[10:-20, 2]
    assert sorted(best["labels"]) == ["a", "c"]
    if classes == 2:
        assert best["phi"] == pytest.approx(np.corrcoef(first, second)[0, 1])
    else:
        assert best["cramers_v"] == pytest.approx(association(crosstab(first, second).count))


def test_inspect_imports_nothing_heavy(tmp_path):
    files = {
        "a.csv": "image,labels\na.jpg,x;y\n",
        "b.csv": "x,c,y1,y2\n1,u,a,b\n,v,a,c\n",
        "c.jsonl": '{"image": "a.jpg", "labels": ["x"]}\n',
        "d.txt": "1,2 1:1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    script = (
        "import sys; from labelfleet.jobs.inspect import inspect, DataOptions\n"
        "for path in sys.argv[1:]: inspect(path, DataOptions())\n"
        "print({'torch', 'ray', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, *(str(tmp_path / name) for name in files)]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "set()"
