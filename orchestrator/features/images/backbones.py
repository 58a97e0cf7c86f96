"""Image features: from the cache where it has them, and computed into it where not."""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.dataset import Images
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine, Task, load_and_apply
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images.assembly import assemble
from labelfleet.orchestrator.features.images.batches import decode_batch, into_batches
from labelfleet.orchestrator.features.images.shards import DamagedShard, Manifest, Shard
from labelfleet.orchestrator.features.images.weights import Pretrained, load_pretrained
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import fastest_precision
from labelfleet.workers.vision.decoding import DECODER_VERSION
from labelfleet.workers.vision.extraction import FEATURE_VERSION, Extractor, extract

log = logging.getLogger(__name__)

SHARD_PIXELS = {"cpu": 64 * 224**2, "cuda": 256 * 224**2}
CORE_SECONDS_A_PIXEL = 0.135 / 224**2
# The weights whose vectors are known to be as accurate in int8; see docs/benchmarks.md.
SAFE_IN_INT8 = ("vgg16.tv_in1k", "resnet18.a1_in1k")

# The digests of a batch, and for each block its shard, or where a task has written it.
Computed = tuple[list[str], list[Shard | str]]


class Backbones:
    """A *block* is a recipe's `channel_block`: 0 for vectors, and above 0 for maps."""

    def __init__(
        self,
        backbones: Sequence[Pretrained],
        precision: str,
        cache: Cache,
        trained_in_int8: Collection[str] | None = None,
    ) -> None:
        """For a finished run, `trained_in_int8` has the digests of the backbones that were."""
        self.backbones, self.precision, self.cache = backbones, precision, cache
        self.trained_in_int8 = trained_in_int8
        self.precisions_used: dict[str, str] = {}  # by digest
        self._manifests: dict[tuple[Extractor, int], Manifest] = {}

    @classmethod
    def load(cls, settings: ImageFeatures, cache: Cache) -> "Backbones":
        backbones = [load_pretrained(name, settings) for name in settings.backbone]
        return cls(backbones, settings.precision, cache)

    def only(self, places: Sequence[int]) -> "Backbones":
        fewer = copy.copy(self)
        fewer.backbones = [self.backbones[place] for place in places]
        return fewer

    def extractor(self, backbone: Pretrained, blocks: Sequence[int], engine: Engine) -> Extractor:
        precision, on_cpu = self.precision, engine.device == "cpu"
        if precision == "auto":
            # Flat backgrounds round one way in int8, so a model stays with what it learned on.
            if self.trained_in_int8 is not None:
                int8 = backbone.digest in self.trained_in_int8
            else:
                safe = backbone.from_hub and backbone.name in SAFE_IN_INT8 and not any(blocks)
                safe &= len(self.backbones) <= 1  # or one backbone would keep a run off GPUs
                int8 = safe and on_cpu and engine.cpu_formats.int8
            formats = engine.cpu_formats if on_cpu and not int8 else None
            precision = "int8" if int8 else fastest_precision(engine.device, formats)
        return Extractor(backbone.name, backbone.digest, backbone.preprocessing, precision)

    def _manifest(self, extractor: Extractor, block: int) -> Manifest:
        if (extractor, block) not in self._manifests:
            key = {"block": block, "decoder": DECODER_VERSION, "version": FEATURE_VERSION}
            self._manifests[extractor, block] = Manifest(self.cache, asdict(extractor) | key)
        return self._manifests[extractor, block]

    def seconds(self, images: Images, block: int) -> float:
        """Roughly, what one core of this machine would need for the images that are not cached."""
        seconds = 0.0
        for backbone in self.backbones:
            manifest = self._manifest(self.extractor(backbone, [block], LocalEngine(0)), block)
            new = np.count_nonzero(manifest.locate(images.digests)[0] < 0)
            seconds += new * backbone.preprocessing.size**2 * CORE_SECONDS_A_PIXEL
        return seconds

    def featurize(self, images: Images, blocks: Sequence[int], engine: Engine) -> list[Features]:
        """The features of each of `blocks`, from at most one pass of each backbone."""
        damaged = set()
        while True:
            manifests = self.compute(images, blocks, engine)
            try:
                return [assemble(own, images.digests, engine) for own in manifests]
            except DamagedShard as error:
                if (location := error.args[0]) in damaged:
                    raise
                log.warning("The cache shard %s Its images are computed again.", error)
                damaged.add(location)
                for manifest in self._manifests.values():
                    manifest.drop(location)

    def compute(
        self, images: Images, blocks: Sequence[int], engine: Engine
    ) -> list[tuple[Manifest, ...]]:
        """Bring the images' features into the cache. For each block, each backbone's manifest."""
        found = [self._compute(backbone, images, blocks, engine) for backbone in self.backbones]
        return list(zip(*found, strict=True))

    def _compute(
        self, backbone: Pretrained, images: Images, blocks: Sequence[int], engine: Engine
    ) -> list[Manifest]:
        extractor = self.extractor(backbone, blocks, engine)
        device = "cpu" if extractor.precision == "int8" else engine.device
        manifests = [self._manifest(extractor, block) for block in blocks]
        missing = np.any([one.locate(images.digests)[0] < 0 for one in manifests], axis=0)
        new = {images.digests[row]: images.paths[row] for row in np.flatnonzero(missing)}
        if new or backbone.digest not in self.precisions_used:
            log.info(
                "%s in %s on %s: %d images to compute, %d cached.",
                *(backbone.name, extractor.precision, device, len(new), np.sum(~missing)),
            )
        self.precisions_used[backbone.digest] = extractor.precision
        if not new:
            return manifests
        folders = [one.folder if engine.can_write(one.folder) else None for one in manifests]
        model = partial(compute_shards, extractor, blocks, folders, self.cache.compiled)
        results = _stream(Images(list(new.values()), list(new)), backbone, model, device, engine)
        with progress.track("Features", len(new)) as advance:
            for digests, shards in results:
                for manifest, one in zip(manifests, shards, strict=True):
                    manifest.add(
                        one if isinstance(one, str) else one.write(manifest.folder), digests
                    )
                advance(len(digests))
        return manifests


def _stream(
    images: Images, backbone: Pretrained, model: Task, device: str, engine: Engine
) -> Iterator[Computed]:
    size = max(1, SHARD_PIXELS[device] // backbone.preprocessing.size**2)
    sent, gpu = not engine.can_read(images.paths), device != "cpu"
    batches = into_batches(images, backbone.preprocessing, size, sent)
    weights = engine.share_once(backbone, backbone.weights)
    if not sent:
        return engine.stream(decode_batch, model, weights, batches, gpu)
    log.info("The workers cannot reach the images, so the driver sends them.")
    calls = ((decode_batch, model, weights, batch.with_contents()) for batch in batches)
    return (result for _, result in engine.map(load_and_apply, calls, len(batches), gpu))


def compute_shards(
    extractor: Extractor,
    blocks: Sequence[int],
    folders: Sequence[str | None],
    compiled: str | None,
    weights: Mapping[str, np.ndarray],
    decoded: tuple[list[str], np.ndarray],
    *,
    device: str,
) -> Computed:
    """A shard goes back to the driver if its folder is None, since tasks cannot write there."""
    digests, pictures = decoded
    results = extract(extractor, weights, pictures, blocks, compiled, device=device)
    shards = (Shard(digests, result.values, result.parts) for result in results)
    pairs = zip(shards, folders, strict=True)
    return digests, [shard.write(folder) if folder else shard for shard, folder in pairs]
