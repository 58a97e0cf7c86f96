"""Filling the templates. Every value is escaped, since labels and ids are the user's text."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

TEMPLATES = Path(__file__).with_name("templates")
PAGE_ROWS = 25


@dataclass(frozen=True)
class Table:
    """Shown a page at a time, so that its length costs a browser almost nothing."""

    headers: Sequence[str]
    rows: list[list[str]]
    text_columns: Sequence[int] = (0,)  # the others hold numbers


@dataclass(frozen=True)
class Grid:
    """A table of shaded cells."""

    title: str
    across: str
    down: str
    columns: list[str]
    rows: list[str]
    cells: list[list[tuple[str, float]]]  # text, and a shade from 0 to 1


def fraction(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (TEMPLATES / "page.js").read_text(encoding="utf-8")
    environment.filters |= {"fraction": fraction, "count": "{:,}".format}
    environment.globals |= {
        "style": (TEMPLATES / "style.css").read_text(encoding="utf-8"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "page_rows": PAGE_ROWS,
    }
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
