"""Boosted trees for a cluster of labels. The cluster's labels share one binning of the features."""

from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy import sparse, special

from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.tables import trees
from labelfleet.workers.tables.descent import DESCENT_PAIRS, descend
from labelfleet.workers.tables.label_features import Derived, WideBlocks
from labelfleet.workers.tables.scaling import fit_extremes, sample_rows, scale_columns
from labelfleet.workers.tables.trees import Booster, Trees
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Job, Learner, Model, Shared, TrainingData, UnitResult

MOST_ROWS, MOST_CELLS = 500_000, 2**26  # that a task learns from; more are sampled
FEWEST_POSITIVES = 3


@dataclass(frozen=True)
class BoostedTrees(Learner):
    """One model an output. A model's arrays are those of `Trees`, and:

    `starts` (outputs + 1,) each output's first tree; `bias` (outputs,); `inputs`, the features that
    trees read; and `means.*`, a CSC matrix whose products with the features they read too.
    """

    @property
    def uses_gpu(self) -> bool:
        return False

    @property
    def prepares(self) -> bool:
        return True

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        rows = np.flatnonzero(data.split.trainable)
        return Shared(Model(fit_extremes(sample_rows(data.features, rows, seed))))

    def embed(self, shared: Model, block: Matrix, device: str) -> Matrix:
        if "factor" in shared.arrays:
            return scale_columns(shared.arrays, block)
        return block.astype(np.float32, copy=False)

    def fit_and_validate(self, job: Job) -> UnitResult:
        cluster = _Cluster(self, job)
        schema = cluster.targets.schema
        fits = [cluster.fit(output) for output in range(schema.n_outputs)]
        held_out = _probabilities(np.transpose([fit.held_out for fit in fits]), schema)
        return UnitResult(Model(cluster.arrays(fits)), held_out)

    def score(self, model: Model, schema: Schema, embedded: Matrix, device: str) -> np.ndarray:
        arrays, (rows, width) = model.arrays, embedded.shape
        stored = tuple(arrays[f"means.{part}"] for part in ("data", "indices", "indptr"))
        means = sparse.csc_array(stored, (width, len(stored[2]) - 1))
        means.check_format(full_check=True)  # the arrays may come from a file
        inputs = np.hstack([_dense(embedded[:, arrays["inputs"]]), _dense(embedded @ means)])
        inputs = np.ascontiguousarray(inputs, np.float32)
        logits, count = np.tile(arrays["bias"], (rows, 1)), len(arrays["roots"])
        grown, step = np.flatnonzero(np.diff(arrays["starts"])), DESCENT_PAIRS // (count + 1) + 1
        for start in range(0, rows if count else 0, step):
            values = arrays["leaves"][descend(arrays, inputs[start : start + step])]
            sums = np.add.reduceat(values.reshape(-1, count), arrays["starts"][grown], axis=1)
            logits[start : start + step, grown] += sums
        return _probabilities(logits, schema)


@dataclass(frozen=True)
class _Fit:
    bias: float
    held_out: np.ndarray  # (scored rows,) logits
    trees: Trees
    derived: Derived | None = None


class _Cluster:
    def __init__(self, learner: BoostedTrees, job: Job) -> None:
        features, split, seed = job.data.features, job.data.split, job.unit.seed
        self.width = features.row_shape[0]
        wide = tuple(block for block in features.column_blocks if block.kind in ("codes", "text"))
        self.narrow = narrow_width(features)
        most = min(MOST_ROWS, MOST_CELLS // max(1, self.narrow))
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(split.trainable))[:most]
        rows = np.union1d(rows, np.flatnonzero(split.scored))
        self.targets = job.data.targets.take(rows).select(job.unit.columns)
        self.trainable, self.scored = split.trainable[rows], split.scored[rows]
        self.unreported, self.refit = ~split.reported[rows], split.refit
        self.folds = [split.fold[rows] == fold for fold in range(split.fold.max() + 1)]
        matrix = learner.embed(job.shared.model, features.take(rows), "cpu")
        self.wide = WideBlocks(matrix, wide, split.group[rows], seed) if wide else None
        self.dataset = trees.binned(_dense(matrix[:, : self.narrow]))

    def fit(self, output: int) -> _Fit:
        schema = self.targets.schema
        target = schema.owners[output]
        labels = self.targets.positives[:, [output]].toarray()[:, 0].astype(np.float32)
        known = ~self.targets.unknown[:, [target]].toarray()[:, 0]
        usable = self.trainable & known
        positives, rows = float(labels[usable].sum()), int(usable.sum())
        # All folds start from one bias, or each would rank its own positives lower.
        bias = float(special.logit((positives + 0.5) / (rows + 1)))
        held_out = np.full(len(labels), bias, np.float32)
        is_mirror = schema.widths[target] == 2 and output == schema.offsets[target]
        learnable = all((usable & ~out).any() for out in self.folds)
        if is_mirror or min(positives, rows - positives) < FEWEST_POSITIVES or not learnable:
            return _Fit(bias, held_out[self.scored], Trees.parse(""))
        rounds = trees.DEFAULT_ROUNDS
        fits = [self._booster(labels, usable & ~out, bias) for out in self.folds]
        if fits:
            valid = [np.flatnonzero(out & self.unreported & known) for out in self.folds]
            kept = [np.flatnonzero(out & self.scored) for out in self.folds]
            rounds, logits = trees.best_rounds([booster for booster, _ in fits], valid, kept)
            held_out[np.concatenate(kept)] = np.concatenate(logits)
        if not rounds:
            return _Fit(bias, held_out[self.scored], Trees.parse(""))
        booster, derived = self._booster(labels, usable, bias) if self.refit else fits[-1]
        return _Fit(bias, held_out[self.scored], booster.trees(rounds), derived)

    def _booster(
        self, labels: np.ndarray, learned: np.ndarray, bias: float
    ) -> tuple[Booster, Derived | None]:
        derived = self.wide.derive(labels, learned) if self.wide else None
        own = derived and trees.binned(derived.values, beside=self.dataset)
        return Booster(own or self.dataset, labels, learned, bias), derived if own else None

    def arrays(self, fits: list[_Fit]) -> dict[str, np.ndarray]:
        """Until they are renumbered, column `width + i` stands for column i of `means`."""
        parts, means = [], [sparse.csc_array((self.width, 0), dtype=np.float32)]
        for fit in fits:
            columns = np.arange(self.narrow)
            if fit.derived and self.wide:
                encoded = np.full(len(fit.derived.means), -1)
                for place, own in enumerate(fit.derived.means):
                    if place in fit.trees.columns:
                        encoded[place] = self.width + len(means) - 1
                        start = self.wide.code_blocks[place].start
                        column = np.pad(own, (start, self.width - start - len(own)))
                        means.append(sparse.csc_array(column[:, None], dtype=np.float32))
                columns = np.concatenate([encoded, fit.derived.terms, columns])
            parts.append(replace(fit.trees, columns=columns[fit.trees.columns]))
        joined, matrix = Trees.joined(parts), sparse.hstack(means, format="csc")
        read, columns = np.unique(joined.columns, return_inverse=True)
        return asdict(replace(joined, columns=columns.astype(np.int32))) | {
            "starts": np.cumsum([0, *(len(part.roots) for part in parts)]),
            "bias": np.array([fit.bias for fit in fits], np.float32),
            "inputs": read[read < self.width],
            **{f"means.{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")},
        }


def narrow_width(features: Features) -> int:
    """How many leading features the trees read as they are."""
    wide = (block.start for block in features.column_blocks if block.kind in ("codes", "text"))
    return next(wide, features.row_shape[0])


def _probabilities(logits: np.ndarray, schema: Schema) -> np.ndarray:
    """Of two classes, only the second has a model. Merging makes more classes sum to 1."""
    proba, firsts = special.expit(logits).astype(np.float32), schema.offsets[:-1]
    proba[:, firsts[schema.widths == 2]] = 1 - proba[:, firsts[schema.widths == 2] + 1]
    return proba


def _dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
