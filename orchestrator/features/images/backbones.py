"""Image features from the cache where it has them, and from tasks over shards where not."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.dataset import Images
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.images.assembly import Assembly, join
from labelfleet.orchestrator.features.images.cache import CacheEntry, Shard
from labelfleet.orchestrator.features.images.scan import content_digest, reading_threads, sizes
from labelfleet.orchestrator.features.images.weights import Pretrained, load_pretrained
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import fastest_precision, integers_are_fastest
from labelfleet.workers.vision.decoding import DECODER_VERSION
from labelfleet.workers.vision.extraction import FEATURE_VERSION, Extractor, extract

log = logging.getLogger(__name__)

SHARD_PIXELS = {"cpu": 64 * 224**2, "cuda": 512 * 224**2}
SHARD_FILE_BYTES = 2**27
CORE_SECONDS_A_PIXEL = 0.135 / 224**2
# The weights whose vectors are known to be as accurate in int8; see docs/benchmarks.md.
SAFE_IN_INT8 = "vgg16.tv_in1k"


class Backbones:
    def __init__(
        self,
        backbones: Sequence[Pretrained],
        precision: str,
        cache: str | None,
        trained_in_int8: Collection[str] | None = None,
    ) -> None:
        """For a finished run, `trained_in_int8` has the digests of the backbones that were."""
        self.backbones, self.precision, self.cache = backbones, precision, cache
        self.trained_in_int8 = trained_in_int8
        self.precisions_used: dict[str, str] = {}  # by digest
        self._entries: dict[tuple[Extractor, int], CacheEntry] = {}

    @classmethod
    def load(cls, settings: ImageFeatures, cache: str | None) -> "Backbones":
        backbones = [load_pretrained(name, settings) for name in settings.backbone]
        return cls(backbones, settings.precision, cache)

    def _entry(self, extractor: Extractor, block: int) -> CacheEntry | None:
        if self.cache is None:
            return None
        key = {"block": block, "decoder": DECODER_VERSION, "version": FEATURE_VERSION}
        entry = CacheEntry(self.cache, asdict(extractor) | key)
        return self._entries.setdefault((extractor, block), entry)

    def _extractor(self, backbone: Pretrained, blocks: Sequence[int], device: str) -> Extractor:
        precision = self.precision
        if precision == "auto":
            integers = self._in_int8(backbone, blocks, device)
            precision = "int8" if integers else fastest_precision(device)
        return Extractor(backbone.name, backbone.digest, backbone.preprocessing, precision)

    def _in_int8(self, backbone: Pretrained, blocks: Sequence[int], device: str) -> bool:
        # Flat backgrounds round one way in int8, so a model should stay with what it learned on.
        if self.trained_in_int8 is not None:
            return backbone.digest in self.trained_in_int8
        safe = backbone.from_hub and backbone.name == SAFE_IN_INT8 and set(blocks) == {0}
        return safe and integers_are_fastest(device)

    def seconds(self, images: Images, block: int) -> float:
        """Roughly, what one core would need for the images that are not cached."""
        seconds = 0.0
        for backbone in self.backbones:
            entry = self._entry(self._extractor(backbone, [block], "cpu"), block)
            new = len(set(images.digests)) - len(entry.index(images.digests) if entry else ())
            seconds += new * backbone.preprocessing.size**2 * CORE_SECONDS_A_PIXEL
        return seconds

    def featurize(self, images: Images, blocks: Sequence[int], engine: Engine) -> list[Features]:
        """The features of each of `blocks`, from at most one pass of each backbone."""
        found = [self._gather(backbone, images, blocks, engine) for backbone in self.backbones]
        return [join(assemblies) for assemblies in zip(*found, strict=True)]

    def _gather(
        self,
        backbone: Pretrained,
        images: Images,
        blocks: Sequence[int],
        engine: Engine,
    ) -> list[Assembly]:
        extractor = self._extractor(backbone, blocks, engine.device)
        device = "cpu" if extractor.precision == "int8" else engine.device
        self.precisions_used[backbone.digest] = extractor.precision
        entries = [self._entry(extractor, block) for block in blocks]
        assemblies = [Assembly(images.digests) for _ in blocks]
        for entry, assembly in zip(entries, assemblies, strict=True):
            for shard in entry.shards(images.digests) if entry else ():
                assembly.add(shard)
        paths = dict(zip(images.digests, images.paths, strict=True))
        new = [digest for digest in paths if any(digest in one.missing for one in assemblies)]
        log.info(
            "%s in %s on %s: %d images to compute, %d cached.",
            *(backbone.name, extractor.precision, device, len(new), len(paths) - len(new)),
        )
        if not new:
            return assemblies
        size = max(1, SHARD_PIXELS[device] // backbone.preprocessing.size**2)
        shards = list(into_shards(new, sizes([paths[digest] for digest in new]), size))
        weights = engine.share_once(backbone, backbone.weights)
        calls = ((extractor, weights, read_checked(shard, paths), blocks) for shard in shards)
        with progress.track("Features", len(new)) as advance:
            for index, results in engine.map(extract, calls, len(shards), gpu=device != "cpu"):
                for entry, assembly, result in zip(entries, assemblies, results, strict=True):
                    shard = Shard(shards[index], result.values, result.parts)
                    if entry and any(digest in assembly.missing for digest in shard.digests):
                        entry.write(shard)
                    assembly.add(shard)
                advance(len(shards[index]))
        return assemblies


def into_shards(digests: list[str], file_bytes: list[int], size: int) -> Iterator[list[str]]:
    shard: list[str] = []
    held = 0
    for digest, more in zip(digests, file_bytes, strict=True):
        if len(shard) == size or held >= SHARD_FILE_BYTES:
            yield shard
            shard, held = [], 0
        shard.append(digest)
        held += more
    yield shard


def read_checked(digests: list[str], paths: dict[str, str]) -> list[bytes]:
    # Tasks get bytes, not paths, so they need no disk in common with the driver.
    def read(digest: str) -> bytes:
        data = storage.read_bytes(paths[digest])
        if content_digest(data) != digest:
            raise UserError(f"{paths[digest]} changed during the run; run the command again.")
        return data

    return list(storage.in_parallel(read, digests, reading_threads(paths[digests[0]])))
