"""The built-in logistic regression, which fits the links of a chain in batches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from labelfleet.workers.chains.design import SPARSE_BELOW, Basis, Device, Part, forward
from labelfleet.workers.chains.links import (
    Base,
    ChainData,
    LinkScorer,
    LinkTargets,
    Trainer,
    indicators,
)
from labelfleet.workers.chains.solver import Problems, Settings, solve
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import UNKNOWN, Schema
from labelfleet.workers.threads import one_thread
from labelfleet.workers.units import Job, Model, Shared, TrainingData, Unit

BATCH_LINKS = 64
BATCH_CELLS = 2**23  # of one working array; tall or wide data get smaller batches
ABSENT_BIAS = -1e4  # the bias of a class that no row had
START_TOL = 0.1  # of the shared start, which need not be exact
DENSE_INPUTS = 32
THREADED_CELLS = 2**20


@dataclass(frozen=True)
class Logistic(Base):
    """A model's arrays: `weights` (features, outputs), `bias`, and in a chain `links`.

    `links` is (outputs, outputs), zero except where an earlier output feeds a later one.
    """

    settings: Settings = field(default_factory=Settings)
    uses_gpu = True

    def prepare(
        self, data: TrainingData, read: Callable[[np.ndarray], Matrix], warm: bool, device: str
    ) -> dict[str, Any]:
        """The solver's view of the features and, if `warm`, unlinked models to start from."""
        split, features = data.split, read(np.arange(len(data.features)))
        with one_thread(features.size < THREADED_CELLS):
            scratch: dict[str, Any] = {"basis": Basis.of(features)}
        del features
        if not warm:
            return scratch
        everything = Unit(0, np.arange(len(data.targets.schema.names)), seed=0)
        job = Job(everything, data, Shared(scratch=dict(scratch)), device)
        # Each fold has its own start, so that no held-out label reaches its model.
        scratch["starts"] = {}
        for fold in range(split.fold.max() + 1) or [None]:
            rows = job.rows(split.fold != fold)
            chain = ChainData(job, rows, read, LinkTargets(data.targets.take(rows)))
            with one_thread(scratch["basis"].matrix.size < THREADED_CELLS):
                scratch["starts"][fold] = (
                    _Trainer(chain, _approximate(self.settings)).train().arrays
                )
        return scratch

    def trainer(self, chain: ChainData) -> Trainer:
        return _Trainer(chain, self.settings)


def _approximate(settings: Settings) -> Settings:
    return replace(settings, tol=max(settings.tol, START_TOL))


def scorer(model: Model, schema: Schema, block: Matrix) -> LinkScorer:
    # The features' share of every link is one product; only the links' share is sequential.
    logits = np.asfortranarray(block @ model.arrays["weights"] + model.arrays["bias"], "f4")

    def score(link: int, inputs: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        outputs = slice(*schema.offsets[link : link + 2])
        own = logits[:, outputs] if rows is None else logits[rows, outputs]
        if inputs.shape[1]:
            weights = model.arrays["links"][: inputs.shape[1], outputs]
            if schema.is_tags:  # not BLAS, whose threads stall on a busy machine at every link
                own = own + np.einsum("ni,i->n", inputs, weights[:, 0].copy())[:, None]
            else:
                own = own + inputs @ weights
        return special.expit(own) if schema.is_tags else special.softmax(own, axis=1)

    return score


@dataclass(frozen=True)
class _Link:
    weights: np.ndarray  # (design columns, its outputs)
    bias: np.ndarray


class _Trainer(Trainer):
    def __init__(self, chain: ChainData, settings: Settings) -> None:
        super().__init__(chain)
        self.settings, self.device = settings, Device(chain.job.device)
        shared = chain.job.shared.scratch.get("basis")
        if shared is None or chain.job.unit.feature_columns is not None:
            self.basis = Basis.of(chain.read(chain.rows))
        else:
            self.basis = shared.take(chain.rows)
        self.features = self.basis.part(self.device)
        outputs = self.schema.n_outputs
        columns = self.features.width + (0 if chain.feed == "none" else outputs)
        self.weights, self.bias = np.zeros((columns, outputs), "f4"), np.zeros(outputs, "f4")
        self.started = np.full(len(self.schema.names), self._load_start())
        self.converged = np.ones(len(self.schema.names), bool)
        self.iterations = 0
        self.latest = 0, [self.features]

    def train(self) -> Model:
        if self.chain.feed == "out_of_fold":
            return super().train()
        # A batch holds consecutive links, since all of them multiply by the last one's inputs.
        count, longest = len(self.schema.names), max(len(self.chain.rows), len(self.weights))
        size = int(np.clip(BATCH_CELLS // longest, 1, BATCH_LINKS))
        if self.schema.widths.max() > 2 and any(map(self.chain.passes_predictions, range(count))):
            size = 1  # each softmax is solved alone anyway
        for links in np.array_split(np.arange(count), -(-count // size)):
            self._solve_batch(links.tolist())
        return self.finish([])

    def _solve_batch(self, links: list[int]) -> None:
        """Solve links together, even if they read each other's predictions.

        They are solved on a guess at those predictions, and those after the first wrong guess are
        solved again. Each round settles a link at least, and in practice few rounds are needed.
        """
        chain = self.chain
        if any(map(chain.passes_predictions, links[:-1])):
            parts = self._parts(chain.visible(links[0]))
            self._solve(links, parts, chain.labels, _approximate(self.settings))
            self._pass_on(links, parts)
        while links:
            parts = self._parts(chain.visible(links[-1]))
            self._solve(links, parts, chain.labels, self.settings)
            changed = self._pass_on(links, parts)
            links = links[links.index(changed[0]) + 1 :] if changed else []

    def _pass_on(self, links: list[int], parts: list[Part]) -> list[int]:
        """Put the links' predictions into the inputs; return the links whose inputs changed."""
        links = list(filter(self.chain.passes_predictions, links))
        if not links:
            return []
        outputs = self.schema.outputs(np.array(links))
        logits = self._logits(parts, self.weights.take(outputs, axis=1), self.bias[outputs])
        changed, ends = [], np.cumsum(self.schema.widths[links])
        for link, own in zip(links, np.split(logits, ends[:-1], axis=1), strict=True):
            codes = self.chain.passed_on(link, self._choose(own))
            if not np.array_equal(codes, self.inputs.codes(link)):
                self.inputs.set(link, codes)
                changed.append(link)
        return changed

    def fit(self, link: int, held_out: np.ndarray | None = None) -> _Link:
        outputs = slice(*self.schema.offsets[link : link + 2])
        before = _Link(self.weights[:, outputs].copy(), self.bias[outputs].copy())
        labels = self.chain.labels
        if held_out is not None:
            labels = labels.copy()
            labels.set(link, np.where(held_out, UNKNOWN, labels.codes(link)))
        self._solve([link], self._design(link), labels, self.settings)
        fitted = _Link(self.weights[:, outputs].copy(), self.bias[outputs].copy())
        if held_out is not None:  # the chain keeps the link that saw every row
            self.weights[:, outputs], self.bias[outputs] = before.weights, before.bias
        return fitted

    def predict(self, link: int, fitted: _Link) -> np.ndarray:
        return self._choose(self._logits(self._design(link), fitted.weights, fitted.bias))

    def finish(self, links: list[Any]) -> Model:
        width = self.features.width
        weights, bias = self.basis.leave(self.weights[:width], self.bias)
        model = Model({"weights": weights, "bias": bias}, {"iterations": self.iterations})
        if self.chain.feed != "none":
            model.arrays["links"] = self.weights[width:]
        if not self.converged.all():
            model.info["warnings"] = [
                f"Logistic regression did not converge in {self.settings.max_iter} iterations. "
                "Raise max_iter or lower C (in a recipe, under base.params), or scale the features."
            ]
        return model

    def _load_start(self) -> bool:
        job, width = self.chain.job, self.features.width
        if self.chain.earlier is not None:
            arrays = self.chain.earlier.arrays
            self.weights[:width], self.bias = self.basis.enter(arrays["weights"], arrays["bias"])
            self.weights[width:] = arrays.get("links", 0)
            return True
        folds = job.data.split.fold[self.chain.rows]
        for fold, arrays in job.shared.scratch.get("starts", {}).items():
            if not np.any(folds == fold):
                outputs = job.data.targets.schema.outputs(job.unit.columns)
                weights, bias = arrays["weights"][:, outputs], arrays["bias"][outputs]
                columns, centre = job.unit.feature_columns, job.shared.scratch["basis"].centre
                if columns is not None:  # hold the others at their means
                    bias = bias + centre @ weights - centre[columns] @ weights[columns]
                    weights = weights[columns]
                self.weights[:width], self.bias = self.basis.enter(weights, bias)
                return True
        return False

    def _solve(
        self, links: list[int], parts: list[Part], labels: LinkTargets, settings: Settings
    ) -> None:
        """Two-class links go in one batch; each link with more classes is a softmax of its own."""
        binary: list[int] = []
        for link in links:
            counts, outputs = labels.counts(link), np.array(labels.outputs(link))
            seen = np.flatnonzero(counts)
            if self.schema.is_tags:
                free = outputs if len(seen) == 2 else outputs[:0]
                fixed = np.array([-ABSENT_BIAS if counts[1] else ABSENT_BIAS])
            else:
                # With two classes, the first keeps a logit of zero.
                free = outputs[seen if len(seen) > 2 else seen[1:]]
                fixed = np.where(counts > 0, 0, ABSENT_BIAS)
            odds = np.log(counts[seen] / counts[seen[:1]])[len(seen) - len(free) :]
            reusable = self.started[link] and np.all(abs(self.bias[free]) < -ABSENT_BIAS / 2)
            if not reusable or len(free) < len(outputs):
                weights, bias = self.weights[:, free], self.bias[free]
                self.weights[:, outputs], self.bias[outputs] = 0, fixed
                self.weights[:, free], self.bias[free] = (weights, bias) if reusable else (0, odds)
            if len(seen) > 2:
                self._descend(free, parts, labels, settings, softmax=True)
            else:
                binary.extend(free)
        self.started[links] = True
        if binary:
            self._descend(np.array(binary), parts, labels, settings, softmax=False)

    def _descend(
        self,
        outputs: np.ndarray,
        parts: list[Part],
        labels: LinkTargets,
        settings: Settings,
        softmax: bool,
    ) -> None:
        links = self.schema.owners[outputs]
        blanks = [labels.blanks[link] for link in (links[:1] if softmax else links)]
        known = 1 - indicators(blanks, labels.n_rows) if any(map(len, blanks)) else None
        width = sum(part.width for part in parts)
        visible = self.features.width + self.schema.offsets[links]
        problems = Problems(labels.dense(outputs.tolist()), known, visible, softmax)
        start = self.weights[:width].take(outputs, axis=1)
        solution = solve(parts, problems, start, self.bias[outputs], settings, self.device)
        self.weights[:width, outputs], self.bias[outputs] = solution.weights, solution.bias
        self.iterations += solution.iterations
        self.converged[links] = solution.converged

    def _design(self, link: int) -> list[Part]:
        if self.latest[0] != link:
            self.latest = link, self._parts(self.chain.visible(link))
        return self.latest[1]

    def _parts(self, visible: int) -> list[Part]:
        """The features and the first `visible` inputs."""
        if visible == 0:
            return [self.features]
        filled = sum(map(len, self.inputs.members[:visible])) / (visible * self.inputs.n_rows)
        if visible <= DENSE_INPUTS or filled > SPARSE_BELOW:
            return [self.features, Part(self.inputs.dense(range(visible)), self.device)]
        return [self.features, Part(self.inputs.leading(visible).tocsr(), self.device)]

    def _logits(self, parts: list[Part], weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return self.device.get(forward(parts, self.device.put(weights))) + bias

    def _choose(self, logits: np.ndarray) -> np.ndarray:
        return (logits[:, 0] > 0).astype(np.int32) if self.schema.is_tags else logits.argmax(axis=1)
