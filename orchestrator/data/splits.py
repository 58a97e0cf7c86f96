"""The training, validation and test rows that a file itself marks."""

import re

TRAIN, VALID, TEST = range(3)
NAMES = ("train", "validation", "test")
_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "train_val"], TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval"], VALID),
    **dict.fromkeys(["test", "testing", "holdout"], TEST),
}


def split_of_path(path: str) -> str | None:
    """`train` for `train/a.jpg`, `train2017/a.jpg` or `train-00000-of-00004.parquet`."""
    for name in path.lower().split("/"):
        word = re.split(r"[-_.0-9]", name)[0]
        if word in _WORDS:
            return NAMES[_WORDS[word]]
    return None
