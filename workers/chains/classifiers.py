"""Base models that learn a link at a time: any scikit-learn classifier, and the dense head."""

import warnings
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse, special

from labelfleet.workers.chains import forest
from labelfleet.workers.chains.links import Base, ChainData, LinkScorer, Trainer, choose, favour
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import UNKNOWN, Schema, Targets
from labelfleet.workers.units import Job, Model, Split, TrainingData, Unit

HELD_OUT_SHARE = 0.15  # of a link's rows, which tell the dense head when to stop
FEWEST_HELD_OUT = 20


class PerLinkBase(Base):
    @abstractmethod
    def fit_link(self, features: Matrix, codes: np.ndarray, seed: int, device: str) -> Model:
        """`codes` holds each of 0, 1, ... at least once. `info["kind"]` says how to score."""

    def trainer(self, chain: ChainData) -> Trainer:
        return _Trainer(self, chain)


@dataclass(frozen=True)
class Classifier(PerLinkBase):
    prototype: Any  # unfitted; cloned for each link
    identity: str  # a hash of `prototype`, whose repr may leave settings out
    bins: int | None = None  # a forest sees each feature at so many levels at most

    def fit_link(self, features: Matrix, codes: np.ndarray, seed: int, device: str) -> Model:
        from sklearn.base import clone
        from sklearn.utils import get_tags

        # A powerset has few rows a class, which scikit-learn takes for a mistaken regression.
        # The filter stays, since `catch_warnings` is not safe among threads.
        warnings.filterwarnings("ignore", "The number of unique classes is greater than 50%")
        estimator = clone(self.prototype)
        settings = estimator.get_params()
        unseeded = [k for k, v in settings.items() if k.endswith("random_state") and v is None]
        estimator.set_params(**dict.fromkeys(unseeded, seed))
        if settings.get("n_neighbors") and settings["n_neighbors"] > len(codes):
            raise UserError(
                f"base.params.n_neighbors is {settings['n_neighbors']:,}, but a model has only "
                f"{len(codes):,} rows to learn from. Lower it."
            )
        dense_only = (
            sparse.issparse(features)
            and hasattr(estimator, "__sklearn_tags__")
            and not get_tags(estimator).input_tags.sparse
        )
        try:
            if forest.is_forest(estimator):
                features = forest.coarsened(features, self.bins) if self.bins else features
                return Model(forest.grow(estimator, features, codes), {"kind": "forest"})
            estimator.fit(_as_input(features, dense_only), codes)
            # Some parameters are checked only when the model is used.
            estimator.predict(_as_input(features[:1], dense_only))
        except Exception as error:  # each library has error types of its own
            raise UserError(
                f"The base model {type(estimator).__name__} cannot learn from this data: "
                f"{str(error).strip() or type(error).__name__} "
                "Change its parameters, or choose another base model."
            ) from error
        return Model({}, {"kind": "estimator", "dense_only": bool(dense_only)}, [estimator])


@dataclass(frozen=True)
class Dense(PerLinkBase):
    settings: dict[str, Any] = field(default_factory=dict)  # of `NeuralHead`
    uses_gpu = True

    def fit_link(self, features: Matrix, codes: np.ndarray, seed: int, device: str) -> Model:
        from labelfleet.workers.heads.neural import NeuralHead

        head = NeuralHead(kind="dense", **self.settings)
        targets = Targets.from_codes(_one_target(codes.max() + 1), codes[:, None])
        split, count = Split.without_validation(len(codes)), int(HELD_OUT_SHARE * len(codes))
        if count >= FEWEST_HELD_OUT:
            held_out = np.random.default_rng(seed).permutation(len(codes)) < count
            split = replace(split, fold=np.where(held_out, 0, -1), scored=held_out, refit=False)
        data = TrainingData(Features.of(features), targets, split)
        job = Job(Unit(0, np.array([0]), seed), data, head.prepare(data, seed, device), device)
        network = head.fit_and_validate(job).model
        return Model(
            _pack({"network": network.arrays, "scaling": job.shared.model.arrays}),
            {"kind": "dense"},
        )


class _Trainer(Trainer):
    def __init__(self, base: PerLinkBase, chain: ChainData) -> None:
        super().__init__(chain)
        self.base, self.features = base, chain.read(chain.rows)
        self.latest = 0, self.features

    def fit(self, link: int, held_out: np.ndarray | None = None) -> Model:
        codes, job = self.chain.labels.codes(link), self.chain.job
        known = codes != UNKNOWN if held_out is None else (codes != UNKNOWN) & ~held_out
        seen, renumbered = np.unique(codes[known], return_inverse=True)
        if len(seen) < 2:
            return Model(info={"kind": "constant", "classes": seen.tolist() or [0]})
        features = self._design(link) if known.all() else self._design(link)[known]
        model = self.base.fit_link(features, renumbered, (job.unit.seed + link) % 2**31, job.device)
        model.info["classes"] = seen.tolist()
        return model

    def predict(self, link: int, fitted: Model) -> np.ndarray:
        scores = _link_scores(fitted, self.schema, link, self._design(link), self.chain.job.device)
        return choose(scores, self.schema.is_tags)

    def finish(self, links: list[Model]) -> Model:
        return Model(
            _pack({str(number): link.arrays for number, link in enumerate(links)}),
            {"links": [link.info for link in links]},
            [estimator for link in links for estimator in link.estimators],
        )

    def _design(self, link: int) -> Matrix:
        visible = self.chain.visible(link)
        if self.latest[0] != visible:
            self.latest = visible, _join(self.features, self.inputs.leading(visible))
        return self.latest[1]


def scorer(model: Model, schema: Schema, block: Matrix, device: str) -> LinkScorer:
    arrays, estimators = _unpack(model.arrays), iter(model.estimators)
    links = [
        Model(arrays[str(number)], info, [next(estimators)] if info["kind"] == "estimator" else [])
        for number, info in enumerate(model.info["links"])
    ]

    def score(link: int, inputs: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        features = _join(block if rows is None else block[rows], inputs)
        return _link_scores(links[link], schema, link, features, device)

    return score


def _link_scores(
    model: Model, schema: Schema, link: int, features: Matrix, device: str
) -> np.ndarray:
    """(rows, the link's outputs) float32; classes that the link never saw get zero."""
    seen, kind = model.info["classes"], model.info["kind"]
    scores = np.zeros((features.shape[0], 2 if schema.is_tags else schema.widths[link]))
    decided = None
    if kind == "constant":
        scores[:, seen] = 1
    elif kind == "forest":
        scores[:, seen] = forest.probabilities(model.arrays, features, len(seen))
    elif kind == "dense":
        scores[:, seen] = _network_scores(model, features, device)
    else:
        features = _as_input(features, model.info["dense_only"])
        scores[:, seen], decided = _estimator_scores(model.estimators[0], features, len(seen))
    if not np.isfinite(scores).all():
        raise UserError(
            "The base model gave scores that are not numbers. Change its parameters, "
            "or choose another base model."
        )
    codes = scores.argmax(axis=1) if decided is None else np.array(seen)[decided]
    own = scores[:, 1:] if schema.is_tags else scores
    return favour(own, codes, schema.is_tags).astype(np.float32)


def _estimator_scores(
    estimator: Any, features: Matrix, n_classes: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Probabilities, and the estimator's own choices where they may not be the likeliest."""
    has_proba = hasattr(estimator, "predict_proba")
    if not has_proba and hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(features)
        if margins.ndim == 1:
            margins = np.c_[np.zeros_like(margins), margins]
        proba = special.softmax(2 * margins, axis=1)  # a margin of 1 is about 88%
        if n_classes == 2:
            return proba, None
    decided = np.ravel(estimator.predict(features)).astype(int)
    if has_proba:
        return estimator.predict_proba(features), decided
    if not hasattr(estimator, "decision_function") or proba.shape[1] != n_classes:
        return np.eye(n_classes)[decided], decided
    return proba, decided


def _network_scores(model: Model, features: Matrix, device: str) -> np.ndarray:
    from labelfleet.workers.heads.neural import NeuralHead

    head, arrays = NeuralHead(kind="dense"), _unpack(model.arrays)
    embedded = head.embed(Model(arrays["scaling"]), features, device)
    schema = _one_target(len(model.info["classes"]))
    return head.score(Model(arrays["network"]), schema, embedded, device)


def _one_target(n_classes: int) -> Schema:
    return Schema(("link",), (tuple(map(str, range(n_classes))),))


def _join(features: Matrix, inputs: Any) -> Matrix:
    """Other libraries' models need one matrix, so here the features are copied."""
    if inputs.shape[1] == 0:
        return features
    if sparse.issparse(features):
        return sparse.hstack([features, sparse.csr_array(inputs)], format="csr")
    return np.hstack([features, _dense(inputs)])


def _as_input(features: Matrix, dense_only: bool) -> Any:
    if not sparse.issparse(features) or dense_only:
        return _dense(features)
    return sparse.csr_matrix(features)  # CatBoost does not know SciPy's sparse arrays


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _pack(groups: dict[str, dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {f"{g}.{name}": array for g, arrays in groups.items() for name, array in arrays.items()}


def _unpack(arrays: dict[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    groups: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        group, _, name = key.partition(".")
        groups[group][name] = array
    return groups
