"""The settings of `finetune`. Light to import: the command line builds its flags from it."""

import re
from dataclasses import dataclass

from labelfleet.orchestrator.config.options import described
from labelfleet.orchestrator.workflows.options import SKIP_BAD_IMAGES
from labelfleet.workers.errors import UserError

AUGMENTATIONS = ("none", "shift", "flip")


@dataclass(frozen=True)
class FinetuneOptions:
    backbone: str = described("A timm model, or a fine-tuned folder.", "NAME", "resnet18.a1_in1k")
    weights: str | None = described("A local file in place of the hub's weights.", "FILE")
    size: int | None = described("The longest side in pixels; default: the backbone's.", "N")
    fit: str = described("How images reach --size: auto, shrink, scale or pad.", "HOW", "auto")
    blocks: str = described("The last blocks that learn; auto: two thirds.", "N|all", "auto")
    epochs: int = described("Passes over the rows; the best is kept.", "N", 8)
    batch_size: int = described("Images in a step, over all workers.", "N", 32)
    learning_rate: float | None = described("The peak step, relative to the weights.", "RATE")
    augment: str = described("none; shift; or flip, which also mirrors.", "KIND", "shift")
    loss: str = described("For tags: any value of head.loss.", "NAME", "bce")
    precision: str = described("auto, float32, bfloat16 or float16.", "TYPE", "auto")
    optimize: str | None = described("The metric that chooses the epoch.", "METRIC")
    unseen: float = described("The share of DATA kept for `train` to validate on.", "SHARE", 0.2)
    workers: int | None = described("Default: one a GPU, or else one a node.", "N")
    seed: int = described("Seeds every random choice.", "N", 0)
    overwrite: bool = described("Replace a backbone or another's checkpoint.", default=False)
    skip_bad_images: bool = described(SKIP_BAD_IMAGES, default=False)

    def __post_init__(self) -> None:
        for flag, least in {"epochs": 1, "batch_size": 4, "workers": 1}.items():
            if (value := getattr(self, flag)) is not None and value < least:
                raise UserError(
                    f"--{flag.replace('_', '-')} must be at least {least}, not {value}."
                )
        if not re.fullmatch(r"auto|all|[1-9][0-9]{0,5}", str(self.blocks)):
            raise UserError(f"--blocks is {self.blocks!r}; use a number from 1, auto or all.")
        if self.precision == "int8":
            raise UserError(
                "--precision int8 cannot learn; use auto, float32, bfloat16 or float16."
            )
        if self.augment not in AUGMENTATIONS:
            raise UserError(f"--augment is {self.augment!r}; use {', '.join(AUGMENTATIONS)}.")
        if self.learning_rate is not None and not 0 < self.learning_rate <= 1:
            raise UserError(f"--learning-rate must lie in (0, 1], not {self.learning_rate}.")
        if not 0 < self.unseen <= 0.5:
            raise UserError(f"--unseen must lie in (0, 0.5], not {self.unseen}.")
