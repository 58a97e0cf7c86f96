"""Made-up tables as businesses have them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

TOPICS = {
    "refund": "refund money back return",
    "late": "late delayed waiting slow",
    "broken": "broken damaged cracked leaking",
    "praise": "thanks great lovely perfect",
}


@dataclass(frozen=True)
class Table:
    columns: pd.DataFrame
    labels: np.ndarray  # (rows, labels) bool
    text: str | None = None
    many: tuple[str, ...] = ()  # categories with thousands of values


def orders(rows: int, labels: int, seed: int) -> Table:
    """Each label follows one thing: a skewed amount, a date, a message or a city. In time order."""
    random = np.random.default_rng(seed)
    amount = random.lognormal(4, 1.8, rows).round(2)
    placed = _times(random, rows, 500)
    city = (random.random(rows) ** 2 * 200).astype(int)
    message, topics = _messages(random, rows)

    def cause(kind: int) -> np.ndarray:
        if kind == 0:
            return 1.5 * (np.log(amount) - random.uniform(4, 6))
        if kind == 1:
            return 4.0 * np.isin(placed.day_of_week, random.choice(7, 2, replace=False)) - 3
        if kind == 2:
            return 5.0 * topics[:, random.integers(len(TOPICS))] - 3
        return random.normal(-1.5, 1.5, 200)[city]

    columns = {"amount": amount, "placed": placed, "message": message}
    columns |= {"city": [f"city {n}" for n in city], "items": random.poisson(2, rows) + 1}
    logits = np.transpose([cause(label % 4) for label in range(labels)])
    return Table(pd.DataFrame(columns), _drawn(random, logits), "message")


def claims(rows: int, labels: int, seed: int) -> Table:
    """Labels follow rules on two columns, among blanks, outliers and 3,000 suppliers."""
    random = np.random.default_rng(seed)
    numbers = np.c_[random.pareto(1.2, (rows, 6)), random.normal(size=(rows, 10))]
    numbers[:, :2] *= random.random((rows, 2)) < 0.4
    opened = _times(random, rows, 900)
    days = random.exponential(12, rows)
    supplier, region = (random.random(rows) ** 2 * 3000).astype(int), random.integers(8, size=rows)

    def condition() -> np.ndarray:
        kind = random.integers(8)
        if kind == 0:
            return (random.random(3000) < 0.4)[supplier]
        if kind == 1:
            return np.isin(region, random.choice(8, 3, replace=False))
        if kind == 2:
            return np.asarray(opened.hour >= random.integers(8, 18))
        column = days if kind == 3 else numbers[:, random.integers(16)]
        return column > np.quantile(column, random.uniform(0.4, 0.8))

    logits = [4.0 * (condition() & condition()) + 1.5 * condition() - 3.5 for _ in range(labels)]
    shown = np.where(random.random(numbers.shape) < 0.05, np.nan, numbers.round(3))
    shown[random.random(rows) < 0.002, 7] = 9999999
    frame = pd.DataFrame(shown, columns=[f"measure_{n}" for n in range(16)])
    frame["opened"], frame["closed"] = opened, opened + pd.to_timedelta(days, "D").round("s")
    frame["supplier"], frame["region"] = [f"S{n}" for n in supplier], [f"R{n}" for n in region]
    return Table(frame, _drawn(random, np.transpose(logits)), many=("supplier",))


def customers(rows: int, labels: int, seed: int) -> Table:
    """Labels follow smooth functions of several correlated, skewed numbers, and a plan."""
    random = np.random.default_rng(seed)
    hidden = random.normal(size=(rows, 24)) @ (np.eye(24) + 0.15 * random.normal(size=(24, 24)))
    plan = random.integers(5, size=rows)
    weights = random.normal(size=(24, labels)) * (random.random((24, labels)) < 0.2)
    first, second = random.integers(24, size=(2, labels))
    logits = np.tanh(hidden) @ weights + 0.5 * hidden[:, first] * hidden[:, second] - 2
    logits += random.normal(0, 0.7, (5, labels))[plan]
    shown = np.c_[np.exp(1.5 * hidden[:, :12]), hidden[:, 12:]] * 10.0 ** random.integers(-2, 5, 24)
    frame = pd.DataFrame(shown, columns=[f"usage_{n}" for n in range(24)])
    frame["plan"] = np.array(["free", "basic", "plus", "team", "firm"])[plan]
    return Table(frame, _drawn(random, logits))


def _times(random: np.random.Generator, rows: int, days: int) -> pd.DatetimeIndex:
    seconds = np.sort(random.integers(days * 86400, size=rows))
    return pd.Timestamp("2023-01-01") + pd.to_timedelta(seconds, "s")


def _messages(random: np.random.Generator, rows: int) -> tuple[list[str], np.ndarray]:
    """Filler words, and one word of each topic that the row has."""
    topics = random.random((rows, len(TOPICS))) < 0.25
    words, messages = [own.split() for own in TOPICS.values()], []
    for own in topics:
        message = [f"w{n}" for n in random.zipf(1.3, random.integers(5, 16)) % 5000]
        message += [words[topic][random.integers(4)] for topic in np.flatnonzero(own)]
        messages.append(" ".join(random.permutation(message)))
    return messages, topics


def _drawn(random: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return random.random(logits.shape) < special.expit(logits)
