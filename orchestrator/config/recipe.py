"""Everything that shapes a model. The defaults here are the `default` recipe."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from labelfleet.orchestrator.config.chains import Base, Chains, SuperClasses
from labelfleet.orchestrator.config.section import Section

Metric = Literal[
    "samples_f1",
    "imageclef_f1",
    "precision",
    "recall",
    "auroc",
    "micro_f1",
    "macro_f1",
    "label_f1",
    "map",
    "p_at_1",
    "p_at_3",
    "p_at_5",
    "ndcg_at_5",
    "psp_at_5",
    "exact_match",
    "hamming_score",
    "sub_exact_match",
]
Method = Literal[
    "auto", "clusters", "boosting", "binary_relevance", "powerset", "super_classes", "chain", "ecc"
]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


class ImageFeatures(Section):
    backbone: tuple[str, ...] = Field(("vgg16.tv_in1k",), min_length=1)
    weights: str | None = None  # a local file in place of the hub's
    size: Annotated[int, Field(ge=32, le=2048)] | None = None  # None: the backbone's own
    fit: Literal["auto", "shrink", "scale", "pad"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    select: bool = False  # keep only those of several backbones that validation favours
    names: bool = True  # use the labels' names, where a backbone has a text tower
    text_encoder: str | None = None  # a sentence encoder in ONNX form, for columns of text

    @field_validator("backbone", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _weights_name_one_backbone(self) -> Self:
        if self.weights is not None and len(self.backbone) > 1:
            raise ValueError("features.weights is for one backbone, but several are named")
        return self


class Pooling(Section):
    window: Count = 32
    stride: Count = 8


class Labels(Section):
    min_count: Annotated[int, Field(ge=0)] = 0
    subset: Literal["all", "commonest", "random"] = "all"
    count: Count = 1000


class Clusters(Section):
    strategy: Literal["none", "random", "occurrences", "redundant", "cooccurrence"] = "random"
    count: Count | None = None  # None: follows the number of labels
    copies: Count = 5  # the most clusters that hold a label, when they are redundant
    pack: Count = 1  # clusters trained in one task, as one batched model
    routing: bool | Literal["auto"] = "auto"  # a router picks the clusters that score a row
    beam: Annotated[Count, Field(le=1000)] = 10  # so many of them


class Head(Section):
    kind: Literal["auto", "linear", "kernel", "dense", "conv"] = "auto"
    cost: Annotated[float, Field(ge=0.01, le=100)] | None = None  # the SVM's C. None: chosen
    landmarks: Annotated[int, Field(ge=16, le=16384)] = 8192
    gamma: Positive | None = None  # None: chosen on training rows
    ridge: Annotated[float, Field(ge=0.001)] | None = None  # likewise
    linear: bool | Literal["wide"] = False  # plain ridge regression, for sparse tables
    blend: bool = False  # also fit a dense head, and mix it in if validation says so
    loss: Literal["bce", "hamming", "propensity", "weighted_bce", "asymmetric"] = "bce"
    hidden: Annotated[Count, Field(le=16384)] = 512
    dropout: float = Field(0.2, ge=0, lt=1)
    epochs: Count = 30
    patience: Count = 3
    batch_size: Count = 256
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3


class Validation(Section):
    fraction: float = Field(0.2, gt=0, le=0.5)  # of the rows, in a fold
    refit: bool = True  # after validation, learn again from all rows


class Recipe(Section):
    method: Method = "auto"
    features: ImageFeatures = ImageFeatures()
    pooling: Pooling = Pooling()
    labels: Labels = Labels()
    clusters: Clusters = Clusters()
    head: Head = Head()
    merge: Literal["indicator", "average", "majority"] = "average"
    chains: Chains = Chains()
    base: Base = Base()
    super_classes: SuperClasses = SuperClasses()
    validation: Validation = Validation()
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None  # None: tuned for `optimize`
    optimize: Metric | None = None  # None: samples_f1 for tags, hamming_score for classes
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    # The dotted keys that the user set, which must all have an effect.
    given: frozenset[str] = Field(frozenset(), exclude=True)

    @property
    def head_kind(self) -> str:
        """`auto` is the kernel head, unless `methods.candidates` picks the linear one."""
        return "kernel" if self.head.kind == "auto" else self.head.kind

    @property
    def reads_maps(self) -> bool:
        return self.method in ("auto", "clusters") and self.head.kind == "conv"

    @property
    def channel_block(self) -> int:
        """0 for vectors. Maps are kept as the maximum of every so many channels.

        Every window that is a multiple of the block is a maximum over neighbouring blocks.
        """
        return math.gcd(self.pooling.window, self.pooling.stride) if self.reads_maps else 0

    def metric(self, is_tags: bool) -> str:
        return self.optimize or ("samples_f1" if is_tags else "hamming_score")
