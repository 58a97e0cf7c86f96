import pandas
import pytest

import labelfleet
from tests.pipeline.made_up import rows_of, tagged, write_table


@pytest.fixture(scope="package")
def train(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))

    def train(data, overrides, **options):
        out = tmp_path_factory.mktemp("run")
        settings = {"method": "clusters"} | overrides
        labelfleet.train(data, out, overrides=settings, engine="local", cache=cache, **options)
        return labelfleet.load(out)

    return train


@pytest.fixture(scope="package")
def image_run(train, pictures, tiny):
    return train(pictures, tiny | {"features.precision": "int8"})


@pytest.fixture(scope="package")
def mixed_run(train, pictures, tiny):
    frame = pandas.DataFrame(rows_of(pictures), columns=["image", "labels"]).assign(age=range(90))
    return train(frame, tiny | {"features.precision": "int8"}, features=["age"])


@pytest.fixture(scope="package")
def table_file(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table") / "rows.csv", *tagged(200))


@pytest.fixture(scope="package")
def table_run(train, table_file):
    return train(table_file, {})


@pytest.fixture(scope="package")
def rows():
    """The first rows of `table_file`."""
    return [{f"x{j}": value for j, value in enumerate(row)} for row in tagged(200)[0][:9].tolist()]


@pytest.fixture(scope="package")
def files(pictures):
    return sorted((pictures.parent / "test").iterdir())[:12]
