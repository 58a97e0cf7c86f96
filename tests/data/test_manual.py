import re
from pathlib import Path

import pytest

from tests.data.helpers import answers, read

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
FIRST_ROWS = {
    "A column of label lists": ["sea", "sky"],
    "One column a label": ["sea", "sky"],
    "One row for each image and label": ["sea", "sky"],
    "Several multi-class targets": ["colour=navy blue", "season=winter"],
    "ImageCLEF, with no header": ["C0040405", "C0817096"],
    "JSON Lines": ["sea", "sky"],
    "COCO": ["sea"],
    "A table of features": ["y1=mild", "y2=1"],
    "ARFF, dense or sparse": ["calm"],
    "libsvm and the Extreme Classification Repository": ["0", "3"],
}


@pytest.mark.parametrize("heading", FIRST_ROWS)
def test_each_example_reads_with_no_options(tmp_path, heading):
    suffix, text = re.search(rf"### {heading}\n\n```(\w+)\n(.*?)```", MANUAL, re.DOTALL).groups()
    assert answers(read(tmp_path, text, f"example.{suffix}").targets)[0] == FIRST_ROWS[heading]
