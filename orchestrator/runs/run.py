"""What a run folder holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import IMAGE_KEYS
from labelfleet.orchestrator.config.loading import to_yaml
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.runs.model_files import ModelFiles
from labelfleet.orchestrator.runs.trained_rows import TrainedRows
from labelfleet.orchestrator.scoring.operating_points import Curve
from labelfleet.orchestrator.storage.models import load_model

if TYPE_CHECKING:
    from labelfleet.orchestrator.features.images.weights import Pretrained

TRAINED_ROWS = "trained_rows.safetensors"


@dataclass(frozen=True, repr=False)
class StoredRun:
    folder: str
    recipe: Recipe
    fitted: Fitted
    encoder: TableEncoder | None
    layout: dict[str, Any]
    backbones: list[dict[str, Any]]
    label_names: dict[str, str]
    summary: dict[str, Any]  # as in metrics.json
    knows_its_rows: bool = False  # a run of format 1 has no TRAINED_ROWS
    curve: Curve | None = None  # precision and recall on the held-out rows

    @property
    def labels(self) -> tuple[str, ...]:
        """The tags or targets, in the order of `predict_proba`."""
        return self.fitted.schema.names

    @property
    def metrics(self) -> dict[str, float]:
        """On validation rows that chose nothing."""
        return dict(self.summary["metrics"])

    @property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% interval, [low, high], of each of `metrics`. A run of format 1 has none."""
        return dict(self.summary.get("intervals", {}))

    def __repr__(self) -> str:
        noun, metric = (
            "labels" if self.fitted.schema.is_tags else "targets",
            self.summary["optimize"],
        )
        figure = f", {metric} {self.metrics[metric]:.3f}" if self.metrics else ""
        return f"<Run {self.folder}: {len(self.labels):,} {noun}{figure}>"

    def recipe_yaml(self) -> str:
        """The recipe, without the keys for inputs that the run lacks."""
        left_out = [] if self.backbones else list(IMAGE_KEYS)
        if not (self.encoder and self.encoder.text_columns):
            left_out.append("features.text_encoder")
        return to_yaml(self.recipe, left_out)

    def featurizer(self, cache: Cache) -> Featurizer:
        if not self.backbones:
            return Featurizer(self.encoder, None).with_sentences(self.recipe.features, cache)
        from labelfleet.orchestrator.features.images.backbones import Backbones

        in_int8 = {one["digest"] for one in self.backbones if one.get("precision") == "int8"}
        precision = self.recipe.features.precision
        backbones = Backbones(self._pretrained, precision, cache, in_int8)
        return Featurizer(self.encoder, backbones).with_sentences(self.recipe.features, cache)

    @cached_property
    def trained_rows(self) -> TrainedRows | None:
        if not self.knows_its_rows:
            return None
        return TrainedRows.from_model(load_model(storage.join(self.folder, TRAINED_ROWS)))

    @cached_property
    def _pretrained(self) -> list["Pretrained"]:
        from labelfleet.orchestrator.runs.backbones import load_backbone

        return [load_backbone(stored, ModelFiles(self.folder)) for stored in self.backbones]
