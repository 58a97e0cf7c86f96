"""Vectors of the labels' names, from the text tower of an image-and-text backbone."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images.hub import image_text_weights, model_file
from labelfleet.orchestrator.features.images.scan import content_digest
from labelfleet.orchestrator.features.images.shards import DamagedShard, Manifest, Shard
from labelfleet.orchestrator.features.images.weights import Pretrained
from labelfleet.workers.runtime import cpu_formats
from labelfleet.workers.vision.image_text import (
    is_open_clip,
    model_config,
    open_clip_model,
    transformers_config,
)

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
    config = model_config(backbone.weights)
    encode = (_open_clip if is_open_clip(config) else _transformers)(backbone.name, config)
    texts = [prompt.format(name.replace("_", " ").lower()) for name in names for prompt in PROMPTS]
    vectors = []
    with progress.track("Label names", len(names)) as advance:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            vectors.append(encode(texts[start : start + TEXTS_AT_ONCE]).float())
            advance(len(vectors[-1]) // len(PROMPTS))
    each = torch.nn.functional.normalize(torch.cat(vectors)).view(len(names), len(PROMPTS), -1)
    return torch.nn.functional.normalize(each.mean(1)).numpy()


def _transformers(name: str, config: dict[str, Any]) -> Callable[[list[str]], torch.Tensor]:
    from transformers import AutoModel, AutoTokenizer

    own = transformers_config(config)
    [folder] = {os.path.dirname(model_file(name, file)) for file in _TOKENIZER_FILES}
    tokenizer = AutoTokenizer.from_pretrained(folder, config=own)
    dtype = torch.bfloat16 if cpu_formats().bfloat16 else torch.float32
    model = AutoModel.from_pretrained(
        os.path.dirname(image_text_weights(name)), config=own, dtype=dtype
    )
    # SigLIP reads its last token, and learned from texts that were padded to the full length.
    shape = {
        "padding": "max_length" if own.model_type == "siglip" else "longest",
        "truncation": True,
    }
    shape["max_length"] = own.text_config.max_position_embeddings
    return lambda texts: (
        model.get_text_features(
            tokenizer(texts, **shape, return_tensors="pt").input_ids
        ).pooler_output
    )


def _open_clip(name: str, config: dict[str, Any]) -> Callable[[list[str]], torch.Tensor]:
    model = open_clip_model(config).eval()
    model.load_state_dict(load_file(image_text_weights(name)))
    from open_clip import tokenize

    return lambda texts: model.encode_text(tokenize(texts, model.context_length))
