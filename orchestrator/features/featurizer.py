"""The one way from rows to features, for training and for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.dataset import Dataset, Images
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.joining import side_by_side
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.encoding import encode
from labelfleet.workers.features import Features

if TYPE_CHECKING:
    from labelfleet.orchestrator.features.images.backbones import Backbones
    from labelfleet.orchestrator.features.tables.sentences import SentenceEncoder


@dataclass(frozen=True)
class Featurizer:
    """`files` are consecutive rows whose images have been scanned. A block is a `channel_block`."""

    encoder: TableEncoder | None
    backbones: "Backbones | None"
    sentences: "SentenceEncoder | None" = None

    @classmethod
    def load(
        cls, encoder: TableEncoder | None, settings: ImageFeatures, cache: Cache
    ) -> "Featurizer":
        backbones = None
        if encoder is None or encoder.beside_images:
            # Only images need torch and timm, which take seconds to import.
            from labelfleet.orchestrator.features.images.backbones import Backbones

            backbones = Backbones.load(settings, cache)
        return cls(encoder, backbones).with_sentences(settings, cache)

    def with_sentences(self, settings: ImageFeatures, cache: Cache) -> "Featurizer":
        """With the recipe's sentence encoder, if it names one and the table has text."""
        if not (self.encoder and self.encoder.text_columns and settings.text_encoder):
            return self
        from labelfleet.orchestrator.features.tables.sentences import SentenceEncoder

        own = SentenceEncoder(settings.text_encoder, self.encoder, cache)
        return replace(self, encoder=replace(self.encoder, text_encoder=own.digest), sentences=own)

    def seconds(self, files: Sequence[Dataset], block: int) -> float:
        """Roughly, the core-seconds that computing the features would take."""
        seconds = self.backbones.seconds(Images.of(files), block) if self.backbones else 0.0
        return seconds + (self.sentences.seconds(sum(map(len, files))) if self.sentences else 0)

    def featurize(self, files: Sequence[Dataset], block: int, engine: Engine) -> Features:
        return self.featurize_blocks(files, [block], engine)[0]

    def featurize_blocks(
        self, files: Sequence[Dataset], blocks: Sequence[int], engine: Engine
    ) -> list[Features]:
        """From at most one pass of each backbone."""
        tables = [file.table for file in files]
        table = encode(self.encoder, tables, engine) if self.encoder else None
        if table is not None and self.sentences:
            table = side_by_side(table, self.sentences.featurize(tables, engine), engine)
        if self.backbones is None:
            assert table is not None
            return [table] * len(blocks)
        images = self.backbones.featurize(Images.of(files), blocks, engine)
        return images if table is None else [side_by_side(one, table, engine) for one in images]

    def fill_cache(self, files: Sequence[Dataset], block: int, engine: Engine) -> None:
        """Compute what `featurize` would, in one stream, for rows that are then taken in parts."""
        if self.backbones is not None:
            self.backbones.compute(Images.of(files), [block], engine)
