"""Settings of the methods that model targets with a base classifier."""

from typing import Any, Literal

from pydantic import Field, field_validator

from labelfleet.orchestrator.config.section import Section

DEPENDENT_METHODS = ("binary_relevance", "powerset", "super_classes", "chain", "ecc")
FORESTS = ("random_forest", "extra_trees")


class Chains(Section):
    count: int = Field(10, ge=1, le=1000, strict=True)
    row_rate: float = Field(1.0, gt=0, le=1)  # share of the rows that each chain learns from
    col_rate: float = Field(1.0, gt=0, le=1)  # share of the features that each chain reads
    # What a link reads of the earlier targets while it learns.
    inputs: Literal["true_labels", "predictions", "out_of_fold"] = "true_labels"
    folds: int = Field(3, ge=2, le=20)  # for out_of_fold
    vote: Literal["majority", "average"] = "majority"
    beam: int = Field(1, ge=1, le=64, strict=True)  # paths kept while decoding; 1 is greedy
    # The columns' order, a random one, or every target's name. None: given for one chain, and
    # random for an ensemble.
    order: Literal["given", "random"] | tuple[str, ...] | None = None

    @field_validator("order", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("given", "random"):
            value = value.split(",")
        return [str(name).strip() for name in value] if isinstance(value, list) else value


class Base(Section):
    kind: str = "logistic"  # logistic, dense, a short name such as svm, or an import path
    params: dict[str, Any] = Field(default_factory=dict)
    # Bring features to one scale. None: for images, and for the kinds that measure distances.
    scale: bool | None = None
    # For forests: round each feature to so many levels of several rows each, so that the stored
    # thresholds give away no row's value.
    bins: int | None = Field(None, ge=2, le=65536)


class SuperClasses(Section):
    max_size: int = Field(6, ge=1)  # targets in a group
    max_combinations: int = Field(64, ge=2)  # seen combinations of classes in a group
    significance: float = Field(0.01, gt=0, lt=1)  # of the test for dependence, over all pairs


def unused_keys(recipe: Any) -> dict[str, tuple[str, str]]:
    """As `effect.unused_keys`, for the sections of this module."""
    unused = {}
    if recipe.method not in DEPENDENT_METHODS:
        unused["base"] = ("method", " or ".join(DEPENDENT_METHODS))
    elif recipe.base.kind not in FORESTS:
        unused["base.bins"] = ("base.kind", " or ".join(FORESTS))
    if recipe.method != "super_classes":
        unused["super_classes"] = ("method", "super_classes")
    if recipe.method not in ("chain", "ecc"):
        return unused | {"chains": ("method", "ecc or chain")}
    if recipe.method == "chain":
        for key in ("count", "row_rate", "col_rate", "vote"):
            unused[f"chains.{key}"] = ("method", "ecc")
    if recipe.chains.inputs != "out_of_fold":
        unused["chains.folds"] = ("chains.inputs", "out_of_fold")
    return unused
