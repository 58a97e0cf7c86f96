"""Tiny image-and-text models with random weights, saved as transformers saves them."""

import functools
import json

import torch

WORDS = [
    "?",
    "<end>",
    "a",
    "photo",
    "of",
    ".",
    "red",
    "white",
    "blue",
    "zero",
    "one",
    "two",
    "teal",
]
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@functools.cache
def tiny_model(kind, root):
    """The folder of a model of `kind`: siglip or clip."""
    import tokenizers
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    text = {"vocab_size": len(WORDS), "max_position_embeddings": 8, "projection_size": 16}
    config = AutoConfig.for_model(
        kind,
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        text_config=TOWER | text | {"eos_token_id": 1, "pad_token_id": 1, "bos_token_id": 0},
        projection_dim=16,
    )
    folder = root / kind
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModel.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 1)]
    )
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<end>").save_pretrained(folder)
    colours = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "resample": 2}
    sizes = {"size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours | sizes))
    return str(folder)
