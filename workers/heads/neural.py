"""The dense head on vectors and the paper's convolutional head on maps, with early stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.errors import UserError
from workers.features import Features, Matrix
from workers.heads import networks
from workers.heads.losses import LOSSES
from workers.heads.scaling import fit_scaling, scale, tensor
from workers.propensity import propensities
from workers.runtime import fastest_precision
from workers.targets import Schema, Targets
from workers.units import SCORING_ROWS, Job, Learner, Model, Shared, TrainingData
from workers.vision.pooling import channels_max_pool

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
            return Shared(Model(fit_scaling(data.features, rows, seed)))
        sample = data.features.take(np.sort(np.random.default_rng(seed).permutation(rows)[:256]))
        deviation, mean = torch.std_mean(self._pool(sample, device).flatten(0, 2), 0, correction=0)
        factor = 1 / (deviation + 0.1 * deviation.mean() + 1e-6)
        return Shared(Model({"centre": mean.cpu().numpy(), "factor": factor.cpu().numpy()}))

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
        logits = networks.forward(weights, embedded)
        scores = logits.sigmoid() if schema.is_tags else _log_softmax(logits, schema).exp()
        return scores.cpu().numpy()

    def fit(self, job: Job, rows: np.ndarray, watch: np.ndarray, earlier: Sequence[Model]) -> Model:
        trainer = _Trainer(self, job, rows)
        epochs = max((model.info["epochs"] for model in earlier), default=self.epochs)
        curve: dict[str, list[float]] = {"training": [], "validation": []}
        best, best_loss, best_epoch = {}, math.inf, 0
        for epoch in range(1, epochs + 1):
            curve["training"].append(trainer.epoch())
            if len(watch):
                curve["validation"].append(trainer.watched_loss(watch))
                if curve["validation"][-1] < best_loss:
                    best, best_loss, best_epoch = trainer.snapshot(), curve["validation"][-1], epoch
                elif epoch - max(best_epoch, FEWEST_EPOCHS) >= self.patience:
                    break
        if not best:
            best, best_epoch = trainer.snapshot(), epochs
        return Model(
            best, {"epochs": best_epoch, "curve": earlier[0].info["curve"] if earlier else curve}
        )


class _Trainer:
    """The state of one fit."""

    def __init__(self, head: NeuralHead, job: Job, rows: np.ndarray) -> None:
        self.head, self.job, self.rows = head, job, rows
        self.targets: Targets = job.data.targets.select(job.unit.columns)
        self.order = np.random.default_rng(job.unit.seed)
        self.generator = torch.Generator(job.device).manual_seed(job.unit.seed)
        counts = self.targets.take(rows).counts()
        self.propensity = tensor(propensities(counts, len(rows), 0.5, 0.4), job.device).float()
        prior = tensor((counts + 0.5) / (len(rows) + 1), job.device).float()
        self.weights = networks.initial_weights(
            head.kind,
            self._inputs(job.data.features.take(rows[:1])).shape[-1],
            head.hidden,
            prior.logit() if self.targets.schema.is_tags else prior.log(),
            self.generator,
        )
        self.optimizer = networks.AdamW(list(self.weights.values()), head.learning_rate)
        self.mixed = _has_bfloat16(job.device)

    def _inputs(self, block: Matrix) -> Tensor:
        return self.head.embed(self.job.shared.model, block, self.job.device)

    def epoch(self) -> float:
        """One pass over the rows; the mean loss of a row."""
        size = min(self.head.batch_size, max(SMALLEST_BATCH, len(self.rows) // FEWEST_STEPS))
        total = torch.zeros((), device=self.job.device)
        for rows, block in shuffled_batches(self.job.data.features, self.rows, size, self.order):
            inputs = self._inputs(block)
            mixed = self.mixed and not inputs.is_sparse_csr
            with torch.autocast(self.job.device, torch.bfloat16, enabled=mixed):
                logits = networks.forward(self.weights, inputs, self.head.dropout, self.generator)
            loss = self._loss(logits, rows)
            self.optimizer.step(loss / size)
            total += loss.detach()
        return float(total) / len(self.rows)

    @torch.no_grad()
    def watched_loss(self, watch: np.ndarray) -> float:
        total = sum(
            float(self._loss(networks.forward(self.weights, self._inputs(block)), rows))
            for rows, block in self.job.data.features.blocks(watch, SCORING_ROWS)
        )
        return total / len(watch)

    def _loss(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return summed_loss(self.head.loss, logits, self.targets.take(rows), self.propensity)

    def snapshot(self) -> dict[str, np.ndarray]:
        return {name: w.detach().cpu().numpy().copy() for name, w in self.weights.items()}


def _has_bfloat16(device: str) -> bool:
    """It has float32's range, so small gradients need no scaling, as float16's would."""
    if device == "cpu":
        return fastest_precision(device) == "bfloat16"
    return torch.cuda.is_bf16_supported(including_emulation=False)


def summed_loss(loss: str, logits: Tensor, targets: Targets, propensity: Tensor) -> Tensor:
    """The loss over the known cells. Multi-class targets always take cross-entropy."""
    device = str(logits.device)
    truth = tensor(targets.positives.toarray(), device).float()
    if not targets.schema.is_tags:
        return -(truth * _log_softmax(logits, targets.schema)).sum()
    cells = LOSSES[loss](logits, truth, propensity)
    if targets.unknown.nnz:
        cells = cells.masked_fill(tensor(targets.unknown.toarray(), device), 0)
    return cells.sum()


def _log_softmax(logits: Tensor, schema: Schema) -> Tensor:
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
