"""The one way from rows to features, for training and for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.dataset import Dataset, Images
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.encoding import encode, encode_beside
from labelfleet.workers.features import Features

if TYPE_CHECKING:
    from labelfleet.orchestrator.features.images.backbones import Backbones


@dataclass(frozen=True)
class Featurizer:
    """`files` are consecutive rows whose images have been scanned. A block is a `channel_block`."""

    encoder: TableEncoder | None
    backbones: "Backbones | None"

    @classmethod
    def load(
        cls, encoder: TableEncoder | None, images: ImageFeatures, cache: Cache
    ) -> "Featurizer":
        if encoder is not None and not encoder.beside_images:
            return cls(encoder, None)
        # Only images need torch and timm, which take seconds to import.
        from labelfleet.orchestrator.features.images.backbones import Backbones

        return cls(encoder, Backbones.load(images, cache))

    def seconds(self, files: Sequence[Dataset], block: int) -> float:
        """Roughly, the core-seconds that computing the features would take."""
        return self.backbones.seconds(Images.of(files), block) if self.backbones else 0.0

    def featurize(self, files: Sequence[Dataset], block: int, engine: Engine) -> Features:
        return self.featurize_blocks(files, [block], engine)[0]

    def featurize_blocks(
        self, files: Sequence[Dataset], blocks: Sequence[int], engine: Engine
    ) -> list[Features]:
        """From at most one pass of each backbone."""
        tables = [file.table for file in files]
        if self.backbones is None:
            assert self.encoder is not None
            return [encode(self.encoder, tables, engine)] * len(blocks)
        images = self.backbones.featurize(Images.of(files), blocks, engine)
        if self.encoder is None:
            return images
        return [encode_beside(one, self.encoder, tables, engine) for one in images]

    def fill_cache(self, files: Sequence[Dataset], block: int, engine: Engine) -> None:
        """Compute what `featurize` would, in one stream, for rows that are then taken in parts."""
        if self.backbones is not None:
            self.backbones.compute(Images.of(files), [block], engine)
