import json

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file

from labelfleet.orchestrator.data.reading import from_memory, read_dataset, read_inputs
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.workers.errors import UserError
from tests.data.helpers import answers, read

TABLE = "id,size,colour,y1,y2,fold\n007,1.5,red,a,1,2\n8,,blue,b,2,10\n9,4.5,red,a,,2\n"
VALUES = [[1.5, "red"], [None, "blue"], [4.5, "red"]]
HEADER = """% a comment
@RELATION 'toy: -C 2'
@attribute 'tag one' {0,1}
@attribute two {0, 1}
@attribute id numeric
@attribute x real
"""


def encoded(train, other=None):
    if isinstance(table := (other or train).table, pa.Table):
        return [[None if x != x else x for x in row.values()] for row in table.to_pylist()]
    stored = json.dumps(TableEncoder.fit(train.table).to_json())
    matrix = TableEncoder.from_json(json.loads(stored)).transform((other or train).table)
    assert matrix.dtype == np.float32
    return (matrix.toarray() if sparse.issparse(matrix) else matrix).tolist()


def test_ids_and_folds_are_never_features(tmp_path):
    data = read(tmp_path, TABLE)
    assert (data.ids, data.table.column_names) == (["007", "8", "9"], ["size", "colour"])
    assert answers(data.targets) == [["y1=a", "y2=1"], ["y1=b", "y2=2"], ["y1=a"]]
    assert encoded(data) == VALUES
    assert read(tmp_path, TABLE, fold_column="fold").folds.tolist() == [0, 1, 0]


def test_a_target_that_is_not_chosen_is_not_a_feature(tmp_path):
    assert read(tmp_path, TABLE, targets="y1").table.column_names == ["size", "colour"]


def test_a_counter_and_copies_of_the_labels_are_not_features(tmp_path):
    rows = [f"{n},{n % 3},{'war;drama' if n % 2 else 'drama'},{n % 2},0\n" for n in range(20)]
    data = read(tmp_path, "film,length,genres,war,drama\n" + "".join(rows))
    assert data.table.column_names == ["length", "drama"]


def test_nan_among_numbered_classes_is_unknown(tmp_path):
    data = read(tmp_path, "x,y1,y2\n.5,2.0,NA\n.2,nan,b\n")
    assert answers(data.targets) == [["y1=2", "y2=NA"], ["y2=b"]]


@pytest.mark.parametrize("targets", ["y1,y2", "y*", "y1..y2", " Y1, Y2"])
def test_targets_by_name_pattern_or_range(tmp_path, targets):
    assert read(tmp_path, TABLE, targets=targets).targets.schema.names == ("y1", "y2")


def test_a_block_of_bits_at_the_edge_is_tags_and_elsewhere_needs_the_option(tmp_path):
    assert read(tmp_path, "a,b,sad,calm\n.5,7,1,0\n.2,3,0,1\n").layout["targets"] == ["sad", "calm"]
    with pytest.raises(UserError, match="--targets"):
        read(tmp_path, "a,sad,calm,b\n.5,1,0,7\n.2,0,1,3\n")


def test_minus_one_is_a_class_in_a_full_table(tmp_path):
    data = read(tmp_path, "x,y1,y2\n.5,-1,0\n.2,1,1\n.1,0,0\n")
    assert data.targets.schema.classes == (("-1", "0", "1"), ("0", "1"))


def test_later_columns_are_matched_by_name_and_keep_their_type(tmp_path):
    train = read(tmp_path, TABLE)
    (tmp_path / "new.csv").write_text("Colour;extra;size\n3;x;0,25\nblue;y;NA\n")
    new = read_inputs([tmp_path / "new.csv"], train.layout)
    assert encoded(train, new) == [[0.25, "3"], [None, "blue"]]
    (tmp_path / "new.csv").write_text("colour,weight\nred,1\n")
    with pytest.raises(UserError, match="'size'"):
        read_inputs([tmp_path / "new.csv"], train.layout)
    with pytest.raises(UserError, match="trained on a table"):
        read_inputs(["a.jpg"], train.layout)


def test_tables_in_memory_read_like_the_file(tmp_path):
    pandas = pytest.importorskip("pandas")
    train = read(tmp_path, TABLE)
    frame = pandas.read_csv(tmp_path / "labels.csv")
    for table in [
        frame[frame.columns[::-1]],
        frame.astype({"colour": "category"}),
        pa.Table.from_pandas(frame),
        frame[["size", "colour"]].to_numpy(),
    ]:
        assert encoded(train, from_memory(table, train.layout)) == VALUES
    with pytest.raises(UserError, match=r"needs \(rows, 2\)"):
        from_memory(np.ones((2, 3)), train.layout)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("inf", "infinite"), ("1e99", "infinite"), ("about 3", "holds numbers"), ('"1,250"', "comma")],
)
def test_a_bad_number_is_named(tmp_path, cell, cause):
    with pytest.raises(UserError, match=f"row 6 .*{cause}"):
        read(tmp_path, "x,y1,y2\n" + "2,a,b\n" * 5 + f"{cell},a,c\n")


def test_dense_arff_agrees_with_scipy(tmp_path):
    text = HEADER + "@attribute c {u,v}\n@data\n1,0,5,0.5,v\n\n0,?,6,?,u\n1,1,7,2e-1,?\n"
    data = read(tmp_path, text.replace("0, 1", "0,1"), "toy.arff")
    expected, _ = arff.loadarff(tmp_path / "toy.arff")
    np.testing.assert_array_equal(data.table["x"].to_numpy(), expected["x"])
    assert (data.ids, data.table["c"].to_pylist()) == (["5", "6", "7"], ["v", "u", ""])
    assert data.targets.codes().tolist() == [[1, 0], [0, -1], [1, 1]]


def test_sparse_arff_stays_sparse_and_matches_other_formats(tmp_path):
    train = read(tmp_path, HEADER + "@data\n{0 1,2 3}\n{}\n{1 ?, 3 ?}\n{3 '2'}\n", "toy.arff")
    assert sparse.issparse(train.table)
    assert train.targets.codes().tolist() == [[1, 0], [0, 0], [0, -1], [0, 0]]
    assert encoded(train) == [[3, 0, 0], [0, 0, 0], [0, 0, 1], [0, 2, 0]]
    later = read(tmp_path, "x,two,id,tag one\n4,1,5,0\n", layout=train.layout)
    assert (encoded(train, later), answers(later.targets)) == ([[5, 4, 0]], [["two"]])


def test_a_value_left_out_of_sparse_arff_is_the_first_declared(tmp_path):
    text = HEADER + "@attribute c {'u, v',w}\n@data\n{0 1,4 w}\n{1 1}\n{4 'u, v'}\n"
    assert read(tmp_path, text, "toy.arff").table["c"].to_pylist() == ["w", "u, v", "u, v"]


def test_mulans_xml_wins_over_the_relation(tmp_path):
    (tmp_path / "toy.xml").write_text('<labels xmlns="m"><label name="two"/></labels>')
    data = read(tmp_path, HEADER + "@data\n1,0,5,.5\n0,1,6,.7\n", "toy-train.arff")
    assert (data.layout["targets"], data.table.column_names) == (["two"], ["tag one", "x"])


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_reads_what_scikit_learn_writes(tmp_path, zero_based):
    random = np.random.default_rng(0)
    features = random.integers(1, 9, (30, 12)) * (random.random((30, 12)) < 0.3) / 4
    labels = random.random((30, 11)) < 0.2
    path = str(tmp_path / "data.txt")
    dump_svmlight_file(features, labels, path, zero_based=zero_based, multilabel=True, comment="x")
    data = read_dataset(path)
    assert encoded(data) == encoded(data, from_memory(features, data.layout)) == features.tolist()
    np.testing.assert_array_equal(data.targets.positives.toarray(), labels)


def test_a_later_libsvm_file_keeps_the_runs_numbering(tmp_path):
    train = read(tmp_path, "0,2 0:1 2:3\n 1:2\n", "train.txt")
    later = read(tmp_path, "2 1:5 7:1\n", "test.txt", train.layout)
    assert encoded(train, later) == [[0, 5, 0]]


def test_the_repositorys_first_line_declares_labels_and_features(tmp_path):
    data = read(tmp_path, "3 4 12\n2,10 0:1\n 1:2\n3\n", "train.txt")
    assert (data.table.shape, len(data.targets.schema.names)) == ((3, 4), 12)
    assert answers(data.targets) == [["10", "2"], [], ["3"]]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x.txt", "3 4 5\n1 0:1\n", "declares 3 rows"),
        ("x.txt", "1 4 5\n1 4:1\n", "line 2 has feature 4"),
        ("x.txt", "1 4 9999999999\n1 0:1\n", "limit"),
        ("x.txt", "1 1:1\n2 1:a\n", "line 2"),
        ("x.txt", "1 1:1\n2 3:1 3:2\n", "line 2 gives a feature twice"),
        ("x.arff", HEADER + "@data\n1,0,5\n", "line 8 has 3 values"),
        ("x.arff", HEADER + "@data\n{9 1}\n", "line 8 has index 9"),
        ("x.arff", HEADER + "@data\n1,7,5,1\n", "does not declare"),
        ("x.jsonl", '{"a": 1}\n{"a": \n', "line 2 is not JSON"),
        ("x.parquet", "text", "Parquet"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text, name)
