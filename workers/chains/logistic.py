"""The built-in logistic regression, which fits the links of a chain in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse, special

from workers.chains.design import SPARSE_BELOW, Basis, Device, Part
from workers.chains.links import Answers, Base, Lesson, LinkScorer, Trainer, indicators
from workers.chains.solver import Problems, Settings, solve
from workers.features import Matrix
from workers.targets import UNKNOWN, Schema
from workers.units import Job, Model, Shared, TrainingData, Unit

BATCH_LINKS = 64
BATCH_CELLS = 2**23  # of one working array; tall or wide data get smaller batches
NEVER = -1e4  # the bias of a class that no row had
START_TOL = 0.1  # a start need not be exact
DENSE_INPUTS = 32


@dataclass(frozen=True)
class Logistic(Base):
    """A model's arrays: `weights` (features, outputs), `bias`, and in a chain `links`.

    `links` is (outputs, outputs), zero except where an earlier output feeds a later one.
    """

    settings: Settings = field(default_factory=Settings)
    prepares = True
    uses_gpu = True

    def prepare(
        self, data: TrainingData, read: Callable[[np.ndarray], Matrix], warm: bool, device: str
    ) -> dict[str, Any]:
        """The solver's view of the features and, if `warm`, unlinked models to start from."""
        split = data.split
        scratch: dict[str, Any] = {"basis": Basis.of(read(np.arange(len(data.features))))}
        if not warm:
            return scratch
        everything = Unit(0, np.arange(len(data.targets.schema.names)), seed=0)
        job = Job(everything, data, Shared(scratch=dict(scratch)), device)
        rough = replace(self.settings, tol=max(self.settings.tol, START_TOL))
        # One for each fold, lest held-out answers reach a model through its start.
        scratch["starts"] = {}
        for fold in range(split.fold.max() + 1) or [None]:
            rows = job.rows(split.fold != fold)
            trainer = _Trainer(
                Lesson(job, rows, read, Answers(data.targets.take(rows)), None), rough
            )
            scratch["starts"][fold] = trainer.finish([]).arrays
        return scratch

    def trainer(self, lesson: Lesson) -> Trainer:
        return _Trainer(lesson, self.settings)


def scorer(model: Model, schema: Schema, block: Matrix) -> LinkScorer:
    # The features' share of every link is one product; only the links' share is sequential.
    logits = np.asfortranarray(block @ model.arrays["weights"] + model.arrays["bias"], "f4")

    def score(link: int, inputs: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        outputs = slice(*schema.offsets[link : link + 2])
        own = logits[:, outputs] if rows is None else logits[rows, outputs]
        if inputs.shape[1]:
            weights = model.arrays["links"][: inputs.shape[1], outputs]
            own = own + inputs @ np.ascontiguousarray(weights)
        return special.expit(own) if schema.is_tags else special.softmax(own, axis=1)

    return score


@dataclass(frozen=True)
class _Link:
    weights: np.ndarray  # (axes + the inputs that it reads, its outputs)
    bias: np.ndarray


class _Trainer(Trainer):
    """Solves all links at once on the inputs as they stand, or on a guess at what they will be.

    If the chain then changes an input, the later links are solved again one by one, which from so
    near takes few steps.
    """

    def __init__(self, lesson: Lesson, settings: Settings) -> None:
        self.lesson, self.settings, self.schema = lesson, settings, lesson.answers.schema
        self.device = Device(lesson.job.device)
        shared = lesson.job.shared.scratch.get("basis")
        if shared is None or lesson.job.unit.feature_columns is not None:
            self.basis = Basis.of(lesson.read(lesson.rows))
        else:
            self.basis = shared.take(lesson.rows)
        self.features = self.basis.part(self.device)
        n_inputs = 0 if lesson.inputs is None else self.schema.n_outputs
        self.weights = np.zeros((self.features.width + n_inputs, self.schema.n_outputs), "f4")
        self.bias = np.zeros(self.schema.n_outputs, "f4")
        self.unconverged: set[int] = set()
        self.iterations = 0
        self.warm = self._load_start()
        self.assumed = lesson.inputs
        if lesson.self_fed:
            self.assumed = self._guess_predictions()
        elif lesson.inputs is not None:
            self.assumed = lesson.inputs.copy()
        self._solve_all(self.assumed, settings)
        self.confirmed = 0  # leading inputs that have turned out as assumed
        self.latest: tuple[int, list[Part]] = (-1, [])

    def fit(self, link: int, hidden: np.ndarray | None = None) -> _Link:
        inputs, visible = self.lesson.inputs, self.lesson.visible(link)
        while self.confirmed < visible and inputs and self.assumed:
            now, assumed = inputs.members[self.confirmed], self.assumed.members[self.confirmed]
            if now is not assumed and not np.array_equal(now, assumed):
                break
            self.confirmed += 1
        outputs = slice(*self.schema.offsets[link : link + 2])
        own = _Link(self.weights[: self.features.width + visible, outputs], self.bias[outputs])
        if hidden is None:
            if self.confirmed < visible:
                self._solve([link], self._design(link), self.lesson.answers, self.settings, True)
            return own
        # Solve in place, and put the link that saw every row back afterwards.
        whole = _Link(own.weights.copy(), own.bias.copy())
        answers = self.lesson.answers.copy()
        answers.set(link, np.where(hidden, UNKNOWN, answers.codes(link)))
        self._solve([link], self._design(link), answers, self.settings, True)
        blind = _Link(own.weights.copy(), own.bias.copy())
        own.weights[:], own.bias[:] = whole.weights, whole.bias
        return blind

    def predict(self, link: int, fitted: _Link) -> np.ndarray:
        return self._choose(self._logits(self._design(link), fitted.weights, fitted.bias))

    def finish(self, links: list[Any]) -> Model:
        width = self.features.width
        weights, bias = self.basis.leave(self.weights[:width], self.bias)
        model = Model({"weights": weights, "bias": bias}, {"iterations": self.iterations})
        if self.lesson.inputs is not None:
            model.arrays["links"] = self.weights[width:]
        if self.unconverged:
            model.info["warnings"] = [
                f"Logistic regression did not converge in {self.settings.max_iter} iterations. "
                "Raise max_iter or lower C (in a recipe, under base.params), or scale the features."
            ]
        return model

    def _load_start(self) -> bool:
        job, width = self.lesson.job, self.features.width
        if self.lesson.earlier is not None:
            arrays = self.lesson.earlier.arrays
            self.weights[:width], self.bias = self.basis.enter(arrays["weights"], arrays["bias"])
            self.weights[width:] = arrays.get("links", 0)
            return True
        folds = job.data.split.fold[self.lesson.rows]
        for fold, arrays in job.shared.scratch.get("starts", {}).items():
            if not np.any(folds == fold):
                outputs = job.data.targets.schema.outputs(job.unit.columns)
                weights, bias = arrays["weights"][:, outputs], arrays["bias"][outputs]
                columns, centre = job.unit.feature_columns, job.shared.scratch["basis"].centre
                if columns is not None and centre is not None:  # hold the others at their means
                    bias = bias + centre @ weights - centre[columns] @ weights[columns]
                weights = weights if columns is None else weights[columns]
                self.weights[:width], self.bias = self.basis.enter(weights, bias)
                return True
        return False

    def _guess_predictions(self) -> Answers:
        """A link that is fed predictions says nearly what it would say alone."""
        if not self.warm:
            self._solve_all(None, replace(self.settings, tol=max(self.settings.tol, START_TOL)))
            self.warm = True
        guess, width = self.lesson.answers.copy(), self.features.width
        for link in range(len(self.schema.names)):
            outputs = slice(*self.schema.offsets[link : link + 2])
            # A fold's model leans on its inputs, so it needs the guesses made so far.
            visible = self.lesson.visible(link) if self.lesson.earlier else 0
            weights = self.weights[: width + visible, outputs]
            logits = self._logits(self._parts(guess, visible), weights, self.bias[outputs])
            guess.set(link, self._choose(logits))
        return guess

    def _solve_all(self, inputs: Answers | None, settings: Settings) -> None:
        # Neighbours in the chain share a batch, so that none multiplies by much later inputs.
        count, longest = len(self.schema.names), max(len(self.lesson.rows), len(self.weights))
        batches = -(-count // int(np.clip(BATCH_CELLS // longest, 1, BATCH_LINKS)))
        for links in np.array_split(np.arange(count), batches):
            visible = 0 if inputs is None else self.lesson.visible(links[-1])
            parts = self._parts(inputs, visible, batched=True)
            self._solve(links.tolist(), parts, self.lesson.answers, settings, self.warm)

    def _solve(
        self,
        links: Sequence[int],
        parts: list[Part],
        answers: Answers,
        settings: Settings,
        warm: bool,
    ) -> None:
        """Two-class links go in one batch; each link with more classes is a softmax of its own."""
        binary = []
        for link in links:
            counts, outputs = answers.counts(link), np.array(answers.outputs(link))
            seen = np.flatnonzero(counts)
            if self.schema.is_tags:
                free = outputs if len(seen) == 2 else outputs[:0]
                fixed = np.array([-NEVER if counts[1] else NEVER])
            else:
                # With two classes, the first keeps a logit of zero.
                free = outputs[seen if len(seen) > 2 else seen[1:]]
                fixed = np.where(counts > 0, 0, NEVER)
            odds = np.log(counts[seen] / counts[seen[:1]])[len(seen) - len(free) :]
            reusable = warm and np.all(abs(self.bias[free]) < -NEVER / 2)
            if not reusable or len(free) < len(outputs):
                weights, bias = self.weights[:, free], self.bias[free]
                self.weights[:, outputs], self.bias[outputs] = 0, fixed
                self.weights[:, free], self.bias[free] = (weights, bias) if reusable else (0, odds)
            if len(seen) > 2:
                self._descend(free, parts, answers, settings, softmax=True)
            else:
                binary.extend(free)
        if binary:
            self._descend(np.array(binary), parts, answers, settings, softmax=False)

    def _descend(
        self,
        outputs: np.ndarray,
        parts: list[Part],
        answers: Answers,
        settings: Settings,
        softmax: bool,
    ) -> None:
        links = self.schema.owners[outputs]
        blanks = [answers.blanks[link] for link in (links[:1] if softmax else links)]
        known = 1 - indicators(blanks, answers.n_rows) if any(map(len, blanks)) else None
        width = sum(part.width for part in parts)
        visible = self.features.width + self.schema.offsets[links]
        problems = Problems(answers.dense(outputs.tolist()), known, visible, softmax)
        start = self.weights[:width].take(outputs, axis=1)
        solution = solve(parts, problems, start, self.bias[outputs], settings, self.device)
        self.weights[:width, outputs], self.bias[outputs] = solution.weights, solution.bias
        self.iterations += solution.iterations
        self.unconverged.difference_update(links[solution.converged])
        self.unconverged.update(links[~solution.converged])

    def _design(self, link: int) -> list[Part]:
        if self.latest[0] != link:
            self.latest = link, self._parts(self.lesson.inputs, self.lesson.visible(link))
        return self.latest[1]

    def _parts(self, inputs: Answers | None, visible: int, batched: bool = False) -> list[Part]:
        if inputs is None or visible == 0:
            return [self.features]
        filled = sum(map(len, inputs.members[:visible])) / (visible * inputs.n_rows)
        matrix: np.ndarray | sparse.sparray
        if visible <= DENSE_INPUTS or filled > SPARSE_BELOW:
            matrix = inputs.dense(range(visible))
        else:
            matrix = inputs.leading(visible).tocsr() if batched else inputs.leading(visible)
        return [self.features, Part(matrix, self.device)]

    def _logits(self, parts: list[Part], weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
        pieces = np.split(weights, [self.features.width])
        products = (p.forward(self.device.put(w)) for p, w in zip(parts, pieces, strict=False))
        return self.device.get(sum(products)) + bias

    def _choose(self, logits: np.ndarray) -> np.ndarray:
        return (logits[:, 0] > 0).astype(np.int32) if self.schema.is_tags else logits.argmax(axis=1)
