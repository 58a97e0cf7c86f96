import pandas as pd
import pytest

from labelfleet import UserError
from tests.data.helpers import read

TIMES = pd.date_range("2024-01-03 07:30", periods=40, freq="31h")


def dates_of(folder, cells, **options):
    rows = "".join(f"{cell};{row % 2};{row % 3 % 2}\n" for row, cell in enumerate(cells))
    return read(folder, f"placed;y1;y2\n{rows}", **options).table["placed"].to_pylist()


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%Y-%m-%dT%H:%MZ",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%b %d, %Y %H:%M",
    ],
)
def test_a_date_is_read_on_the_clock_that_it_was_written_in(pattern, tmp_path):
    assert dates_of(tmp_path, TIMES.strftime(pattern)) == list(TIMES)


def test_a_day_that_could_be_a_month_needs_the_option(tmp_path):
    cells = [f"{day:02}/{month:02}/2024" for month in (1, 2, 3) for day in range(1, 11)]
    with pytest.raises(UserError, match="--date-order dmy"):
        dates_of(tmp_path, cells)
    assert dates_of(tmp_path, cells, date_order="mdy")[1] == pd.Timestamp(2024, 2, 1)


def test_a_blank_is_missing_and_an_impossible_date_is_named(tmp_path):
    cells = list(TIMES.strftime("%Y-%m-%d"))
    assert dates_of(tmp_path, [*cells, ""])[-1] is None
    with pytest.raises(UserError, match="row 41 has '2024-02-31'"):
        dates_of(tmp_path, [*cells, "2024-02-31"])
