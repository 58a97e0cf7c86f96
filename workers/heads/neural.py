"""The dense head on vectors and the paper's convolutional head on maps, with early stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.heads import networks
from labelfleet.workers.heads.losses import LOSSES
from labelfleet.workers.heads.scaling import fit_scaling, scale, tensor
from labelfleet.workers.propensity import propensities
from labelfleet.workers.runtime import fastest_precision
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import Job, Learner, Model, Shared, TrainingData, UnitResult
from labelfleet.workers.vision.pooling import channels_max_pool

# Small sets take smaller batches, so that an epoch still moves the weights.
FEWEST_STEPS = 12
SMALLEST_BATCH = 8
# The first epochs mostly learn label frequencies, and may look like a plateau.
FEWEST_EPOCHS = 3


@dataclass(frozen=True)
class NeuralHead(Learner):
    kind: str = "dense"
    loss: str = "bce"
    hidden: int = 512
    dropout: float = 0.2
    epochs: int = 30
    patience: int = 3
    batch_size: int = 256
    learning_rate: float = 2e-3
    window: int = 32  # of ChannelsMaxPooling
    stride: int = 8

    @property
    def prepares(self) -> bool:
        return True

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        rows = np.flatnonzero(data.split.trainable)
        if self.kind == "dense":
            return Shared(Model(fit_scaling(data.features, rows, seed), {"seed": seed}))
        sample = data.features.take(np.sort(np.random.default_rng(seed).permutation(rows)[:256]))
        deviation, mean = torch.std_mean(self._pool(sample, device).flatten(0, 2), 0, correction=0)
        factor = 1 / (deviation + 0.1 * deviation.mean() + 1e-6)
        arrays = {"centre": mean.cpu().numpy(), "factor": factor.cpu().numpy()}
        return Shared(Model(arrays, {"seed": seed}))

    def _pool(self, maps: Matrix, device: str) -> Tensor:
        """`maps` hold the maxima of blocks of channels, so a window spans a few blocks."""
        block = math.gcd(self.window, self.stride)
        blocks = tensor(maps, device).float()
        if self.window > block * blocks.shape[-1]:
            raise UserError(f"pooling.window={self.window} is more than the backbone's channels.")
        return channels_max_pool(blocks, self.window // block, self.stride // block)

    def embed(self, shared: Model, block: Matrix, device: str) -> Tensor:
        if self.kind == "conv":
            centre, factor = (tensor(shared.arrays[name], device) for name in ("centre", "factor"))
            return self._pool(block, device).sub_(centre).mul_(factor)
        inputs = scale(shared.arrays, block, device)
        # Rows have about unit length. Longer ones make Adam's steps count for more.
        return inputs * (8.0 if inputs.is_sparse_csr else min(inputs.shape[1], 256) ** 0.5)

    def score(self, model: Model, schema: Schema, embedded: Tensor, device: str) -> np.ndarray:
        weights = {name: tensor(array, device) for name, array in model.arrays.items()}
        return probabilities(networks.forward(weights, embedded), schema)

    def fit_and_validate(self, job: Job) -> UnitResult:
        return self.fit_and_validate_pack([job])[0]

    def fit_and_validate_pack(self, jobs: Sequence[Job]) -> list[UnitResult]:
        def fit(
            rows: np.ndarray, valid: np.ndarray, earlier: Sequence[Sequence[Model]]
        ) -> list[Model]:
            training = PackTraining(self, jobs, rows, valid, earlier)
            while training.active:
                training.epoch()
            return training.models()

        return self.cross_fit(jobs, fit)


@dataclass
class History:
    """One unit's losses, and its best epoch so far."""

    max_epochs: int
    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    best_epoch: int = 0
    best_loss: float = math.inf
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the validation rows


class PackTraining:
    """A pack of units that train an epoch at a time. Each stops by itself, and leaves the stack.

    `valid` holds the rows for early stopping. Without any, a unit trains for as many epochs as
    its models in `earlier` did.
    """

    def __init__(
        self,
        head: NeuralHead,
        jobs: Sequence[Job],
        rows: np.ndarray,
        valid: np.ndarray,
        earlier: Sequence[Sequence[Model]],
    ) -> None:
        self.trainer, self.valid, self.earlier = _Trainer(head, jobs, rows), valid, earlier
        limits = (max((m.info["epochs"] for m in own), default=head.epochs) for own in earlier)
        self.active = self.histories = list(map(History, limits))

    def epoch(self) -> None:
        trainer, kept = self.trainer, []
        losses = trainer.epoch()
        validation = trainer.validate(self.valid) if len(self.valid) else []
        for place, history in enumerate(self.active):
            history.training.append(losses[place])
            epoch, improves = len(history.training), False
            ends = epoch == history.max_epochs
            if validation:
                loss, scores = validation[place]
                history.validation.append(loss)
                if improves := loss < history.best_loss:
                    history.best_loss, history.scores = loss, scores
                elif not history.best_epoch:  # the loss is NaN, and so are the scores
                    history.scores = scores
                waited = epoch - max(history.best_epoch, FEWEST_EPOCHS)
                ends |= not improves and waited >= trainer.head.patience
            if improves or (ends and not history.weights):
                history.weights, history.best_epoch = trainer.snapshot(place), epoch
            if not ends:
                kept.append(place)
        if 0 < len(kept) < len(self.active):
            trainer.keep(kept)
        self.active = [self.active[place] for place in kept]

    def models(self) -> list[Model]:
        models = []
        for history, earlier in zip(self.histories, self.earlier, strict=True):
            own = {"training": history.training, "validation": history.validation}
            curve = earlier[0].info["curve"] if earlier else own
            models.append(Model(history.weights, {"epochs": history.best_epoch, "curve": curve}))
        return models


class _Trainer:
    """The state of one fit of a stack of units.

    Batches and dropout follow the run's seed and first weights the unit's, so a unit learns the
    same whichever others are beside it.
    """

    def __init__(self, head: NeuralHead, jobs: Sequence[Job], rows: np.ndarray) -> None:
        self.head, self.job, self.rows, self.device = head, jobs[0], rows, jobs[0].device
        seed = self.job.shared.model.info["seed"]
        self.order = np.random.default_rng(seed)
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self._select([job.unit.columns for job in jobs])
        shares = tensor((self.counts + 0.5) / (len(rows) + 1), self.device).float()
        biases = shares.logit() if self.targets.schema.is_tags else shares.log()
        width = self._inputs(self.job.data.features.take(rows[:1])).shape[-1]
        generators = (torch.Generator(self.device).manual_seed(job.unit.seed) for job in jobs)
        first = [
            networks.initial_weights(head.kind, width, head.hidden, bias, generator)
            for bias, generator in zip(biases.split(self.widths), generators, strict=True)
        ]
        self.optimizer = networks.AdamW(networks.stack(first), head.learning_rate)
        self.mixed = _has_bfloat16(self.device)

    def _select(self, columns: list[np.ndarray]) -> None:
        """Lay the outputs of units with the targets `columns` side by side."""
        every = self.job.data.targets
        self.columns, self.targets = columns, every.select(np.concatenate(columns))
        self.widths = [int(every.schema.widths[own].sum()) for own in columns]
        self.counts = self.targets.take(self.rows).counts()
        propensity = propensities(self.counts, len(self.rows), 0.5, 0.4)
        self.propensity = tensor(propensity, self.device).float()

    def keep(self, places: list[int]) -> None:
        self.optimizer.keep(places)
        self._select([self.columns[place] for place in places])

    def _inputs(self, block: Matrix) -> Tensor:
        return self.head.embed(self.job.shared.model, block, self.device)

    def epoch(self) -> list[float]:
        """One pass over the rows; each unit's mean loss of a row."""
        size = min(self.head.batch_size, max(SMALLEST_BATCH, len(self.rows) // FEWEST_STEPS))
        totals = torch.zeros(sum(self.widths), device=self.device)
        for rows, block in shuffled_batches(self.job.data.features, self.rows, size, self.order):
            inputs, weights = self._inputs(block), self.optimizer.weights
            mixed = self.mixed and not inputs.is_sparse_csr
            with torch.autocast(self.device, torch.bfloat16, enabled=mixed):
                logits = networks.forward_stack(weights, inputs, self.head.dropout, self.generator)
            losses = self._losses(self._joined(logits), rows)
            self.optimizer.step(losses.sum() / size)
            totals += losses.detach()
        return self._by_unit(totals / len(self.rows))

    @torch.no_grad()
    def validate(self, valid: np.ndarray) -> list[tuple[float, np.ndarray]]:
        """Each unit's mean loss of a row, and its scores."""
        totals, scores = torch.zeros(sum(self.widths), device=self.device), []
        for rows, block in self.job.data.features.blocks(valid, self.head.batch_size):
            logits = self._joined(
                networks.forward_stack(self.optimizer.weights, self._inputs(block))
            )
            totals += self._losses(logits, rows)
            scores.append(probabilities(logits, self.targets.schema))
        by_unit = np.split(np.concatenate(scores), np.cumsum(self.widths)[:-1], axis=1)
        return list(zip(self._by_unit(totals / len(valid)), map(np.copy, by_unit), strict=True))

    def _joined(self, stacked: Tensor) -> Tensor:
        """(rows, outputs) logits, without the stack's padding."""
        pairs = zip(stacked.unbind(), self.widths, strict=True)
        return torch.cat([unit[:, :width] for unit, width in pairs], 1)

    def _losses(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        """(outputs,) summed over `rows`."""
        return _cell_losses(self.head.loss, logits, self.targets.take(rows), self.propensity).sum(0)

    def _by_unit(self, losses: Tensor) -> list[float]:
        return [float(part.sum()) for part in losses.cpu().split(self.widths)]

    def snapshot(self, place: int) -> dict[str, np.ndarray]:
        weights = networks.unstack(self.optimizer.weights, place, self.widths[place])
        return {name: w.detach().cpu().numpy().copy() for name, w in weights.items()}


def _has_bfloat16(device: str) -> bool:
    """It has float32's range, so small gradients need no scaling, as float16's would."""
    if device == "cpu":
        return fastest_precision(device) == "bfloat16"
    return torch.cuda.is_bf16_supported(including_emulation=False)


def summed_loss(loss: str, logits: Tensor, targets: Targets, propensity: Tensor) -> Tensor:
    return _cell_losses(loss, logits, targets, propensity).sum()


def _cell_losses(loss: str, logits: Tensor, targets: Targets, propensity: Tensor) -> Tensor:
    """Zero for blank cells. Multi-class targets always take cross-entropy."""
    device = str(logits.device)
    truth = tensor(targets.positives.toarray(), device).float()
    if not targets.schema.is_tags:
        return -truth * class_log_softmax(logits, targets.schema)
    cells = LOSSES[loss](logits, truth, propensity)
    if targets.unknown.nnz:
        cells = cells.masked_fill(tensor(targets.unknown.toarray(), device), 0)
    return cells


def probabilities(logits: Tensor, schema: Schema) -> np.ndarray:
    scores = logits.sigmoid() if schema.is_tags else class_log_softmax(logits, schema).exp()
    return scores.cpu().numpy()


def class_log_softmax(logits: Tensor, schema: Schema) -> Tensor:
    return torch.cat([part.log_softmax(1) for part in logits.split(schema.widths.tolist(), 1)], 1)


def shuffled_batches(
    features: Features, rows: np.ndarray, size: int, order: np.random.Generator, shards: int = 4
) -> Iterator[tuple[np.ndarray, Matrix]]:
    """Each of `rows` once, holding only `shards` shards at a time: all of them may not fit."""
    owners = np.searchsorted(features.starts, rows, side="right") - 1
    turns = order.permutation(np.unique(owners))
    for start in range(0, len(turns), shards):
        held = turns[start : start + shards]
        window = features.holding(held)
        chosen = order.permutation(rows[np.isin(owners, held)])
        for batch in np.array_split(chosen, -(-len(chosen) // size)):
            batch.sort()
            yield batch, window.take(batch)
