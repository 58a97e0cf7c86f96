"""Columns of dates and times, as timestamps on the clock that they were written in."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labelfleet.orchestrator.data import cells
from labelfleet.workers.errors import UserError

ORDERS = ("dmy", "mdy")  # of day, month and year, where the year does not come first
TIMESTAMP = pa.timestamp("ms")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}}"
)
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_ZONE = r" ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)"
_BLANK = r"^(|\?|-|na|nat|n/a|#n/a|nan|null|none|<na>)$"
_LOOKED_AT = 2000


def looks_like_dates(column: cells.Column) -> bool:
    """Whether four in five of the filled cells do; `read_dates` then names the others."""
    if pa.types.is_temporal(column.type):
        return not pa.types.is_duration(column.type)
    if not cells.is_text(column):
        return False
    text = cells.as_text(column.take(cells.from_numpy(_spread(len(column)))))
    dates = cells.matches(text, rf"^(({_DAY})([t, ]+{_TIME}({_ZONE})?)?|\d\d?:\d\d:\d\d)$").sum()
    return bool(dates > 0.8 * (~cells.matches(text, _BLANK)).sum())


def read_dates(name: str, column: cells.Column, order: str | None) -> tuple[pa.Array, str | None]:
    """The timestamps, and the one of ORDERS that they were read in, if it mattered."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        local = pc.local_timestamp(column) if getattr(column.type, "tz", None) else column
        return cells.whole(local.cast(TIMESTAMP, safe=False)), order
    if cells.is_text(column):
        with suppress(pa.ArrowInvalid):  # plain ISO dates need none of what follows
            return cells.whole(column.cast(TIMESTAMP)), order
    coded = cells.Coded.of(column)
    text = cells.strings(coded.values)
    text = pc.replace_substring_regex(text, rf"(?i)({_TIME}){_ZONE}$", r"\1")
    text = pc.replace_substring_regex(text, rf"(?i)^({_TIME})$", r"1970-01-01 \1")
    filled = ~cells.matches(text, _BLANK)
    readings = {one: _parse(text, filled, one) for one in ([order] if order else ORDERS)}
    unread = {one: filled & np.isnat(times) for one, times in readings.items()}
    best = min(readings, key=lambda one: int(unread[one].sum()))
    if unread[best].any():
        value = coded.values[unread[best].argmax()]
        raise UserError(
            f"data row {coded.first_row(value)} has {value[:60]!r} in column {name!r}, which holds "
            f"dates. Write it as 2024-12-31, leave it blank, or pass --categorical {name!r}."
        )
    whole = [times[filled] for one, times in readings.items() if not unread[one].any()]
    if (whole[0] != whole[-1]).any():
        value = coded.values[np.flatnonzero(filled)[(whole[0] != whole[-1]).argmax()]]
        raise UserError(
            f"data row {coded.first_row(value)} has {value!r} in column {name!r}, where the day or "
            "the month could come first. Pass --date-order dmy or --date-order mdy."
        )
    return pa.array(readings[best][coded.codes], TIMESTAMP), best if len(whole) == 1 else None


def _spread(rows: int) -> np.ndarray:
    return np.arange(0, rows, max(1, rows // _LOOKED_AT))


def _parse(text: pa.Array, filled: np.ndarray, order: str) -> np.ndarray:
    """NaT where a cell is no date."""
    import pandas

    for pattern, rewritten in [
        (r"^(\d\d?/\d\d?/)(\d\d\b)", r"\120\2"),
        (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),  # with points, the day comes first
        (r"^(\d\d?)[-/](\d\d?)[-/](\d{4})", r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"),
    ]:
        text = pc.replace_substring_regex(text, pattern, rewritten)
    values = np.array(text.to_pylist(), object)
    times = np.full(len(values), np.datetime64("NaT", "ms"))
    for layout in ("ISO8601", "mixed"):  # the second is much slower
        left = filled & np.isnat(times)
        found = pandas.to_datetime(values[left], format=layout, errors="coerce", utc=True)
        times[left] = found.tz_localize(None).to_numpy("datetime64[ms]")
    return times
