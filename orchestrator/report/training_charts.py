"""Charts of how a model was trained: its tasks, their epochs, and its threshold."""

import numpy as np

from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.report.charts import Axis, Chart, Series, bar_chart
from labelfleet.orchestrator.scoring.decisions import Rule

MOST_BARS = 100
MOST_CURVES = 10


def task_charts(member: Member, noun: str) -> list[Chart]:
    """`noun` says what the units hold: labels or targets."""
    count = len(member.seconds)
    shown = np.sort(np.argsort(member.seconds)[-MOST_BARS:])
    sizes = [len(member.columns[unit]) for unit in shown]
    measure, scale = ("seconds", 1) if max(member.seconds) >= 1 else ("milliseconds", 1000)
    times = [scale * member.seconds[unit] for unit in shown]
    which = f"The {MOST_BARS} slowest of {count:,} tasks. " if count > MOST_BARS else ""
    held = f"{which}The {noun} that each task learned."
    total = f"{which}{sum(member.seconds):,.2f} s in all, without the shared preparation."
    return [
        bar_chart("Cluster sizes", held, "task", noun, sizes, whole=True),
        bar_chart("Task times", total, "task", measure, times),
    ]


def learning_curves(members: list[Member]) -> Chart | None:
    """Only neural models learn in epochs."""
    curves = [m.info["curve"] for member in members for m in member.models if "curve" in m.info]
    series = [
        Series("line", np.arange(1, len(curve[name]) + 1), curve[name], f"{style} thin", name)
        for curve in curves[:MOST_CURVES]
        for name, style in (("training", "first"), ("validation", "second"))
        if curve[name]
    ]
    if not series:
        return None
    losses = np.concatenate([np.asarray(one.ys) for one in series])
    x = Axis.linear("epoch", max(len(c["training"]) for c in curves[:MOST_CURVES]), whole=True)
    y = Axis.linear("loss of a row", losses[np.isfinite(losses)].max(initial=0))
    which = f"the first {MOST_CURVES} tasks" if len(curves) > MOST_CURVES else "each task"
    return Chart("Learning curves", f"Of {which}; the best epoch is kept.", x, y, series)


def threshold_curve(rule: Rule) -> Chart | None:
    if not rule.curve:
        return None
    [metric] = set(rule.curve) - {"threshold"}
    thresholds = rule.curve["threshold"]
    series = [
        Series("line", thresholds, rule.curve[metric]),
        Series("line", [rule.threshold] * 2, [0, 1], "guide", f"chosen: {rule.threshold:.3g}"),
    ]
    note = "On the tuning rows."
    if rule.boost:
        note += " Hard labels' scores are raised first."
    if rule.relative:
        note += " Scores count relative to a row's best."
    x = Axis.linear("threshold", max(thresholds))
    return Chart("Threshold curve", note, x, Axis.linear(metric, 1), series)
