import gzip
import json
import logging

import pyarrow as pa
import pytest
from pyarrow import parquet

from labelfleet.orchestrator.data import limits
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset, read_inputs
from labelfleet.workers.errors import UserError
from tests.data.helpers import answers, read, save_image

IDS = ["a.jpg", "b.jpg", "c.jpg"]
TAGS = [["sea", "sky"], ["sky"], []]
CLEAN = "image,labels\na.jpg,sky;sea\nb.jpg,sky\nc.jpg,\n"
RECORDS = [{"image": name, "labels": tags} for name, tags in zip(IDS, TAGS, strict=True)]
COCO = {
    "images": [{"id": 9 - n, "file_name": name} for n, name in enumerate(IDS)],
    "categories": [{"id": 5, "name": "sky"}, {"id": 1, "name": "sea"}],
    "annotations": [
        {"image_id": image, "category_id": category}
        for image, category in [(8, 5), (9, 5), (9, 1), (9, 1)]
    ],
}
LAYOUTS = {
    "clean.csv": CLEAN,
    "commas.csv": 'image,labels\na.jpg,"sky, sea"\nb.jpg,sky\nc.jpg,\n',
    "unquoted-commas.csv": "image,labels\na.jpg,sky,sea\nb.jpg,sky\nc.jpg\n",
    "pipes.csv": CLEAN.replace(";", "|"),
    "python.csv": "image,labels\na.jpg,\"['sky', 'sea']\"\nb.jpg,['sky']\nc.jpg,[]\n",
    "numpy.csv": "image,labels\na.jpg,['sky' 'sea']\nb.jpg,['sky']\nc.jpg,[]\n",
    "json-lists.csv": 'image,labels\na.jpg,"[""sky"",""sea""]"\nb.jpg,"[""sky""]"\nc.jpg,[]\n',
    "postgres.csv": 'image,labels\na.jpg,"{sky,""sea""}"\nb.jpg,{sky}\nc.jpg,{}\n',
    "slots.csv": "image,label1,label2\na.jpg,sea,sky\nb.jpg,sky,\nc.jpg,,\n",
    "counted.csv": "image,labels,num_labels\na.jpg,sky;sea,2\nb.jpg,sky,1\nc.jpg,,0\n",
    "columns.csv": "image,sky,sea\na.jpg,1,1\nb.jpg,1.0,0\nc.jpg,0,0\n",
    "booleans.csv": "image,sky,sea\na.jpg,TRUE,True\nb.jpg,true,False\nc.jpg,FALSE,false\n",
    "ticks.csv": "image,sky,sea\na.jpg,x,x\nb.jpg,x,\nc.jpg,,\n",
    "signs.csv": "image,sky,sea\na.jpg,1,1\nb.jpg,1,-1\nc.jpg,-1,-1\n",
    "pairs.csv": "image,label\na.jpg,sky\nb.jpg,sky\na.jpg,sea\nc.jpg,\n",
    "verified.csv": "ImageID,LabelName,Confidence\na.jpg,sky,1\na.jpg,sea,1\nb.jpg,sky,1\n"
    "b.jpg,sea,0\nc.jpg,sky,0\n",
    "imageclef2017.txt": "a.jpg\tsky,sea\nb.jpg\tsky\nc.jpg\t\n",
    "tabs.txt": "a.jpg\t\tsky\tsea\nb.jpg\tsky\nc.jpg\n",
    "spaces.txt": "a.jpg sky sea\nb.jpg sky\nc.jpg\n",
    "headerless.csv": CLEAN.partition("\n")[2],
    "excel.csv": "\ufeffsep=;\r\nImage;Labels;\r\n"
    'a.jpg;"sky;sea";\r\nb.jpg;sky;\r\nc.jpg;;\r\n;;\r\n',
    "padded.csv": '# exported\nimage , labels\n a.jpg, "sky ; sea;"\n  \nb.jpg,sky\nc.jpg,',
    "titled.csv": "Survey,\n\n" + CLEAN,
    "pandas.csv": ",labels,image\n0,sky;sea,a.jpg\n1,sky,b.jpg\n2,,c.jpg\n",
    "packed.CSV.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "boxes.jsonl": "\n".join(json.dumps(record | {"boxes": [[1, 2]]}) for record in RECORDS),
    "records.json": json.dumps(RECORDS),
    "by-id.json": json.dumps(dict(zip(IDS, TAGS, strict=True))),
    "coco.json": json.dumps(COCO),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows(tmp_path, name):
    data = read(tmp_path, LAYOUTS[name], name)
    assert (data.ids, answers(data.targets)) == (IDS, TAGS)
    assert data.images == [str(tmp_path / name) for name in IDS]
    assert data.targets.unknown.nnz == 0


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_later_file_may_have_another_layout(tmp_path, name):
    for first, later in [("clean.csv", name), (name, "clean.csv"), (name, "columns.csv")]:
        train = read(tmp_path, LAYOUTS[first], first)
        layout = json.loads(json.dumps(train.layout))
        test = read(tmp_path, LAYOUTS[later], later, layout)
        assert answers(align_targets(test.targets, train.targets.schema)) == TAGS
    layout = read(tmp_path, LAYOUTS[name], name).layout
    assert read_inputs([tmp_path / name], layout).ids == IDS


def test_parquet_holds_real_lists(tmp_path):
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "x.parquet")
    assert answers(read_dataset(tmp_path / "x.parquet").targets) == TAGS


def test_indicator_vectors_name_labels_by_position(tmp_path):
    data = read(tmp_path, 'image,labels\na.jpg,"[0, 1, 1]"\nb.jpg,"[1, 0, 0]"\n')
    assert answers(data.targets) == [["1", "2"], ["0"]]


def test_ids_and_labels_stay_as_typed(tmp_path):
    data = read(tmp_path, "id,labels\n007,NA;None\n1e3,N/A\n7,null;007\n")
    assert data.ids == ["007", "1e3", "7"]
    assert answers(data.targets) == [["NA", "None"], ["N/A"], ["007", "null"]]


def test_spellings_that_look_alike_are_one_label_or_are_named(tmp_path, caplog):
    data = read(tmp_path, "image,labels\na.jpg,cafe\u0301;Sky\nb.jpg,caf\xe9;sky\n")
    assert data.targets.schema.names == ("Sky", "caf\xe9", "sky")
    assert "Sky / sky" in caplog.text


def rows_of(cells):
    return "image,labels\n" + "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells))


def test_words_that_recombine_are_labels_and_a_fixed_phrase_is_one(tmp_path):
    mixed = read(tmp_path, rows_of(["haze road", "road", "haze", "haze road"]))
    assert mixed.targets.schema.names == ("haze", "road")
    fixed = read(tmp_path, rows_of(["bare soil", "sea"] * 2))
    assert fixed.targets.schema.names == ("bare soil", "sea")


def test_an_unclear_space_stops_and_the_answer_is_remembered(tmp_path):
    text = rows_of(["bare soil", "wet soil", "sea"])
    with pytest.raises(UserError, match=r"--separator space .*'bare soil'.*\n.*--separator none"):
        read(tmp_path, text)
    for separator, expected in [("none", ["bare soil"]), ("space", ["bare", "soil"])]:
        layout = read(tmp_path, text, separator=separator).layout
        assert answers(read(tmp_path, rows_of(["bare soil"]), layout=layout).targets) == [expected]


def test_a_comma_inside_a_training_label_never_separates(tmp_path):
    layout = read(tmp_path, rows_of(['"flu, viral;cough"', "cough;rash"])).layout
    later = read(tmp_path, rows_of(['"flu, viral"']), layout=layout)
    assert answers(later.targets) == [["flu, viral"]]


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({}, [[1, -1], [0, -1]]),
        ({"blank": "absent"}, [[1, 0], [0, -1]]),
        ({"minus_one": "present"}, [[1, -1], [0, 1]]),
    ],
)
def test_blanks_and_minus_ones_beside_zeros_are_unknown(tmp_path, caplog, options, codes):
    caplog.set_level(logging.INFO)
    data = read(tmp_path, "Path,Edema,Mass\na.jpg,1.0,\nb.jpg,0.0,-1.0\n", **options)
    assert data.targets.codes().tolist() == codes
    assert "--blank" in caplog.text and "--minus-one" in caplog.text


def test_other_columns_beside_images_are_multi_class_targets(tmp_path):
    data = read(tmp_path, "image,colour,size,fold\na.jpg,NA,10,1\nb.jpg,red,9.0,2\nc.jpg,,9,1\n")
    assert data.targets.schema.classes == (("NA", "red"), ("9", "10"))
    assert data.targets.codes().tolist() == [[0, 1], [1, 0], [-1, 0]]


def test_a_patients_age_is_not_a_target_but_a_colour_is(tmp_path):
    rows = "a.jpg,{},1,0,1\nb.jpg,{},0,1,1\n"
    assert read(tmp_path, "Path,Age,a,b,c\n" + rows.format(61, 35)).layout["unused"] == ["Age"]
    mixed = read(tmp_path, "Path,hair,a,b,c\n" + rows.format("red", "grey"))
    assert mixed.targets.schema.names == ("hair", "a", "b", "c")


def test_patients_are_groups_with_one_code_in_every_file(tmp_path):
    lines = [f"{n}.jpg,a;b,P{n // 2}\n" for n in range(24)] + ["x.jpg,a,\n", "y.jpg,a,\n"]
    data = read(tmp_path, "image,labels,PatientID\n" + "".join(lines))
    assert len(set(data.groups)) == 14 and data.groups[2] == data.groups[3]
    later = read(tmp_path, "image,labels,PatientID\nz.jpg,a,P1\n", layout=data.layout)
    assert later.groups[0] == data.groups[2]


def test_images_are_found_without_an_extension_and_in_the_usual_folders(tmp_path):
    save_image(tmp_path / "train" / "x.1.png")
    save_image(tmp_path / "train" / "sub" / "y.JPG")
    data = read(tmp_path, "id,labels\nx.1,a;b\nsub\\y,a\n", "train.csv")
    assert data.images == [str(tmp_path / "train/x.1.png"), str(tmp_path / "train/sub/y.JPG")]
    (tmp_path / "other").mkdir()
    assert (
        read(tmp_path / "other", "id,labels\nx.1,a;b\n", layout=data.layout).images
        == data.images[:1]
    )
    save_image(tmp_path / "train" / "x.1.jpg")
    with pytest.raises(UserError, match=r"x\.1\.jpg and x\.1\.png"):
        read_dataset(tmp_path / "train.csv")


def test_inputs_are_files_folders_or_a_list(tmp_path):
    layout = read(tmp_path, CLEAN).layout
    for name in ["in/b.png", "in/a/c.JPG", "in/.hidden.png", "in/.cache/d.png"]:
        save_image(tmp_path / name)
    (tmp_path / "in/notes.txt").write_text("cat\ndog\n")
    folder, file = str(tmp_path / "in"), str(tmp_path / "in/b.png")
    assert read_inputs([folder], layout).ids == ["a/c.JPG", "b.png"]
    assert read_inputs([file, folder], layout).ids == [file, f"{folder}/a/c.JPG", file]
    assert read_inputs([tmp_path / "in/notes.txt"], layout).ids == ["cat", "dog"]
    with pytest.raises(UserError, match="one data file alone"):
        read_inputs([file, tmp_path / "labels.csv"], layout)


def test_unseen_tags_and_classes_follow_the_runs_own(tmp_path, caplog):
    train = read(tmp_path, CLEAN)
    test = read(tmp_path, "image,sky,cat\na.jpg,,1\nb.jpg,1,0\n", layout=train.layout)
    aligned = align_targets(test.targets, train.targets.schema)
    assert aligned.schema.names == ("sea", "sky", "cat")
    assert aligned.codes().tolist() == [[0, -1, 1], [0, 1, 0]]
    assert "'cat'" in caplog.text

    train = read(tmp_path, "image,baseColour,size\na.jpg,red,S\nb.jpg,tan,L\n")
    test = read(tmp_path, "Size,Base Colour,image\nS,blue,a.jpg\n,tan,b.jpg\n", layout=train.layout)
    aligned = align_targets(test.targets, train.targets.schema)
    assert aligned.schema.classes == (("red", "tan", "blue"), ("L", "S"))
    assert aligned.codes().tolist() == [[2, 1], [1, -1]]


BITS = "image,a,b\n" + "".join(f"{n}.jpg,{n % 2},1\n" for n in range(6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("image,labels\n", "no data rows"),
        (b"image,labels\na.jpg,caf\xe9\n", "line 2 is not UTF-8"),
        ("Survey,2024,May\n\n" + CLEAN, "line 3 has 2 cells"),
        (CLEAN + CLEAN, "row 4 repeats the header"),
        ('image,labels\na.jpg,"sky\nb.jpg,sea\n', "line 2 has a quote"),
        (CLEAN + "d.jpg,sea|sky\n", "--separator"),
        (CLEAN + ",sky\n", "row 4 names no image"),
        ("image,tags,keywords\na.jpg,a;b,c;d\n", "--labels"),
        ("image,a,a\na.jpg,1,0\n", "more than one column is called 'a'"),
        (BITS + "x.jpg,1\n", "line 8 has 2 cells"),
        (BITS + "x.jpg,O,1\n", "row 7 has 'O' in column 'a'"),
        (BITS + "Total,3,6\n", "totals"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, cause):
    with pytest.raises(UserError, match=rf"(?s)labels\.csv: .*{cause}"):
        read(tmp_path, text)


def test_a_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 1)
    with pytest.raises(UserError, match="limit of 1"):
        read(tmp_path, CLEAN)
