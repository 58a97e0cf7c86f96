"""The rule by which `predict`, `evaluate` and `serve` decide, given the user's options."""

import logging

from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.decisions import Rule, check_top_k
from labelfleet.orchestrator.scoring.operating_points import Curve, with_threshold
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)


def decision_rule(run: StoredRun, options: PredictOptions) -> Rule:
    """The run's own rule, unless the options set a threshold, a precision or a recall."""
    rule, schema = run.fitted.rule, run.fitted.schema
    check_top_k(options.top_k, schema)
    flags = {
        "--top-k": options.top_k,
        "--threshold": options.threshold,
        "--min-precision": options.min_precision,
        "--min-recall": options.min_recall,
    }
    given = [(flag, value) for flag, value in flags.items() if value is not None]
    if len(given) > 1:
        raise UserError(f"Give {given[0][0]} or {given[1][0]}, not both.")
    if not given or options.top_k is not None:
        return rule
    [(flag, value)] = given
    if not 0 <= value <= 1:
        raise UserError(f"{flag} is {value:g}; give a number from 0 to 1, such as 0.9.")
    if options.threshold is not None:
        return with_threshold(rule, schema, value)
    curve = _curve(run, flag)
    point = curve.for_recall(value) if options.min_precision is None else curve.for_precision(value)
    answered = f", and answers {curve.given[point] / curve.true:.1%} of the targets"
    log.info(
        "A threshold of %g has %s on the run's held-out rows%s.",
        *(curve.thresholds[point], curve.describe(point), "" if schema.is_tags else answered),
    )
    return with_threshold(rule, schema, curve.thresholds[point])


def _curve(run: StoredRun, flag: str) -> Curve:
    if run.curve is not None:
        return run.curve
    if not run.knows_its_rows:
        cause = "is from an earlier labelfleet. Train it again to get one"
    else:
        cause = "had too few labelled rows to hold out. Train it on more"
    raise UserError(
        f"{flag} needs a curve of precision and recall, and {run.folder} {cause}, "
        "or try values of --threshold with `labelfleet evaluate`."
    )
