"""The options that workflows share. Light to import: the commands build their flags from it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from labelfleet.orchestrator.config.options import described

if TYPE_CHECKING:
    from labelfleet.orchestrator.config.recipe import Recipe

type Location = str | os.PathLike[str]
SKIP_BAD_IMAGES = "Go on without images that cannot be read."
THUMBNAILS = "Put small copies of some images in the report."
LABEL_NAMES = "Pairs of a label and its readable name."


@dataclass(frozen=True)
class RecipeOptions:
    recipe: "Location | Recipe" = described(
        "default, best, fast, paper, ecc or a file.", "NAME|FILE", "default", type=str
    )
    overrides: Mapping[str, Any] | Sequence[str] | None = described(
        "Override one key of the recipe; repeatable.", "KEY=VALUE", flag="--set", type=list[str]
    )
    optimize: str | None = described("The metric to tune for; samples_f1 for tags.", "METRIC")
    seed: int | None = described("Seeds every random choice; default: 0.", "N")

    @property
    def settings(self) -> dict[str, Any]:
        """The dotted keys that these options set in the recipe."""
        from labelfleet.orchestrator.config.loading import flatten, parse_settings

        given = self.overrides or {}
        flags = {"optimize": self.optimize, "seed": self.seed}
        keys = flatten(given if isinstance(given, Mapping) else parse_settings(given))
        return keys | {key: value for key, value in flags.items() if value is not None}

    def load(self) -> "Recipe":
        from labelfleet.orchestrator.config.loading import load_recipe

        return load_recipe(self.recipe, self.settings)


@dataclass(frozen=True)
class TrainOptions:
    valid: Any = described("Rows to validate on, never trained on.", "DATA", type=str)
    overwrite: bool = described("Replace a finished result in --out.", default=False)
    skip_bad_images: bool = described(SKIP_BAD_IMAGES, default=False)
    label_names: Location | None = described(LABEL_NAMES, "FILE", type=str)
    new_labels: Location | None = described(
        "Tags without an example, one name a line; never validated.", "FILE", type=str
    )
    thumbnails: bool = described(THUMBNAILS, default=False)


@dataclass(frozen=True)
class PredictOptions:
    top_k: int | None = described("Give each row its K best tags.", "K")
    skip_bad_images: bool = described(SKIP_BAD_IMAGES, default=False)
    threshold: float | None = described("Give only labels that score at least T.", "T")
    min_precision: float | None = described("Give as many labels as keep this share right.", "P")
    min_recall: float | None = described("Give enough labels to find this share of them.", "R")


@dataclass(frozen=True)
class ReportOptions:
    report: Location | None = described("Also write a page about these rows.", "FILE", type=str)
    thumbnails: bool = described(THUMBNAILS, default=False)
    overwrite: bool = described("Replace a file that is no earlier report.", default=False)


@dataclass(frozen=True)
class OutputOptions:
    out: str | None = described(".csv, .parquet or .jsonl; default: stdout.", "FILE")
    imageclef: bool = described("Write an ImageCLEF submission.", default=False)
    label_names: str | None = described(LABEL_NAMES, "FILE")
    overwrite: bool = described("Replace a file that is not predictions.", default=False)
