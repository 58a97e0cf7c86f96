"""Vectors of the labels' names, from the text tower of an image-and-text backbone."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images.hub import model_file
from labelfleet.orchestrator.features.images.scan import content_digest
from labelfleet.orchestrator.features.images.shards import DamagedShard, Manifest, Shard
from labelfleet.orchestrator.features.images.weights import Pretrained
from labelfleet.workers.runtime import cpu_formats
from labelfleet.workers.vision.image_text import model_config

log = logging.getLogger(__name__)

PROMPTS = ("a photo of {}.", "{}")
TEXTS_AT_ONCE = 32
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def has_words(name: str) -> bool:
    """False for a code, such as 17, C0040405 or n01440764."""
    return bool(re.search(r"[^\W\d_]", name)) and not re.fullmatch(r"\w{0,2}[_-]?\d{3,}\w*", name)


def text_vectors(backbone: Pretrained, names: Sequence[str], cache: Cache) -> np.ndarray:
    """(names, width) float32 of unit length. The cache keeps them, so each is computed once."""
    manifest = Manifest(
        cache, {"name": backbone.name, "weights": backbone.digest, "texts": PROMPTS}
    )
    digests = [content_digest(name.encode(errors="replace")) for name in names]
    found: dict[str, np.ndarray] = {}
    locations = list(manifest.shards)
    for number in set(manifest.locate(digests)[0]) - {-1}:
        with suppress(DamagedShard):
            shard = Shard.read(locations[number])
            found |= zip(shard.digests, shard.values, strict=True)
    if new := {one: name for one, name in zip(digests, names, strict=True) if one not in found}:
        shard = Shard(list(new), _encode(backbone, list(new.values())).astype(np.float16), ())
        shard.write(manifest.folder)
        found |= zip(shard.digests, shard.values, strict=True)
    return np.array([found[digest] for digest in digests], np.float32)


@torch.inference_mode()
def _encode(backbone: Pretrained, names: list[str]) -> np.ndarray:
    from transformers import AutoModel, AutoTokenizer

    config = model_config(backbone.weights)
    [folder] = {os.path.dirname(model_file(backbone.name, file)) for file in _TOKENIZER_FILES}
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config)
    dtype = torch.bfloat16 if cpu_formats().bfloat16 else torch.float32
    model = AutoModel.from_pretrained(folder, config=config, dtype=dtype)
    texts = [prompt.format(name.replace("_", " ").lower()) for name in names for prompt in PROMPTS]
    # SigLIP reads its last token, and learned from texts that were padded to the full length.
    padding = "max_length" if config.model_type == "siglip" else "longest"
    longest, vectors = config.text_config.max_position_embeddings, []
    with progress.track("Label names", len(names)) as advance:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            tokens = tokenizer(
                texts[start : start + TEXTS_AT_ONCE],
                padding=padding,
                truncation=True,
                max_length=longest,
                return_tensors="pt",
            )
            vectors.append(model.get_text_features(tokens.input_ids).pooler_output.float())
            advance(len(vectors[-1]) // len(PROMPTS))
    each = torch.nn.functional.normalize(torch.cat(vectors)).view(len(names), len(PROMPTS), -1)
    return torch.nn.functional.normalize(each.mean(1)).numpy()
