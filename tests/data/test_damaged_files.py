import random
from contextlib import suppress

import pytest

from labelfleet.orchestrator.data.reading import read_inputs
from labelfleet.orchestrator.data.summary import summarize
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.workers.errors import UserError
from tests.data.helpers import read
from tests.data.test_label_files import LAYOUTS
from tests.data.test_tables import HEADER, TABLE

SAMPLES = {name: text for name, text in LAYOUTS.items() if isinstance(text, str)} | {
    "table.csv": TABLE,
    "classes.csv": "image,colour,size\na.jpg,red,S\nb.jpg,tan,\n",
    "dense.arff": HEADER + "@attribute c {u,'v w'}\n@data\n1,0,5,0.5,'v w'\n0,?,6,?,u\n",
    "sparse.arff": HEADER + "@data\n{0 1,2 3}\n{}\n{1 ?, 3 2}\n",
    "libsvm.txt": "0,2 0:1 2:3\n 1:2\n",
    "repository.txt": "3 4 12\n2,10 0:1\n 1:2\n3\n",
}
SLIPS = [*",;|\t\n \"'[]{}:?#-.0\0é", "", "", "null", "1e999", "9" * 20, "[]", "{}"]
TRIALS = 25


@pytest.mark.parametrize("name", SAMPLES)
def test_a_slip_is_read_or_refused_with_a_message(tmp_path, name):
    rng = random.Random(name)
    layout = read(tmp_path, SAMPLES[name], name).layout
    for _ in range(TRIALS):
        text = SAMPLES[name]
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(text))
            text = text[:start] + rng.choice(SLIPS) + text[start + rng.choice([0, 1, 3, 30]) :]
        for known in (None, layout):
            with suppress(UserError):
                data = read(tmp_path, text, name, known)
                assert summarize(data)["rows"] == len(data.targets) > 0
                if data.table is not None:
                    assert TableEncoder.fit(data.table).transform(data.table).shape[0] == len(data)
        with suppress(UserError):
            assert read_inputs([tmp_path / name], layout).ids
