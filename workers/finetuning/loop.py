"""One worker's fine-tuning: fit the head, then train epoch by epoch and keep the best.

Every worker draws the same batches from the seed and takes its part of each, so neither the
number of workers nor a resumption changes what is learned.
"""

import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labelfleet.workers.errors import UserError
from labelfleet.workers.finetuning.job import BEST, CURRENT, OPTIMIZER, FinetuneJob, Report, under
from labelfleet.workers.finetuning.network import Network
from labelfleet.workers.finetuning.pictures import augmented, common_shape, resized
from labelfleet.workers.finetuning.process_group import ProcessGroup
from labelfleet.workers.heads.neural import probabilities, shuffled_batches, summed_loss
from labelfleet.workers.propensity import propensities
from labelfleet.workers.runtime import fastest_precision, is_out_of_memory
from labelfleet.workers.units import Model

HEAD_ROWS = 8192  # the most that the head is first fitted on
HEAD_PASSES, FEWEST_HEAD_STEPS, HEAD_BATCH = 3, 40, 128
HEAD_RATE = 0.01  # alone; half of it beside the backbone
DROPOUT = 0.2
# Batch norm undoes most of the harm of a large step.
RATE_WITH_BATCH_NORM, RATE_WITHOUT = 0.015, 0.002
WARM_UP = 0.1  # of the whole schedule
SMALLEST_SCALE = 0.01  # of a tensor, for its learning rate: some start at zero
STEPS_BETWEEN_REPORTS = 20  # a report waits for every worker
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def fine_tune(
    job: FinetuneJob, rank: int, size: int, state: Model | None, report: Report, *, device: str
) -> None:
    """Go on from the checkpoint `state`, if any. The result is the last checkpoint's BEST."""
    report({"started_after": len(state.info["history"]) - 1 if state else 0}, None)
    try:
        trainer = Trainer(job, ProcessGroup(rank, size), device)
        if state:
            trainer.restore(state)
        while len(trainer.history) <= job.schedule.epochs:
            if trainer.history:
                trainer.epoch(lambda rows: report({"rows": rows}, None))
            else:
                trainer.fit_head()
            metrics = trainer.history[-1] | {"rows": trainer.rows_done}
            report(metrics, None if rank else trainer.checkpoint())
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"A worker ran out of memory ({device}); lower --batch-size, --size or --blocks."
            ) from None
        raise
    digest = hashlib.sha256()
    for weight in trainer.network.state_dict().values():
        digest.update(_array(weight).tobytes())
    report({"digests": trainer.group.gather(digest.hexdigest()[:32])}, None)


@dataclass(frozen=True)
class Batch:
    size: int  # over all workers
    rows: np.ndarray  # this worker's
    pictures: list[np.ndarray]
    dropout: np.ndarray


class Trainer:
    def __init__(self, job: FinetuneJob, group: ProcessGroup, device: str) -> None:
        self.job, self.schedule = job, job.schedule
        self.group, self.device = group, device
        self.rows = np.flatnonzero(~job.validation)
        self.valid = np.flatnonzero(job.validation)
        self.counts = job.targets.take(self.rows).counts()
        propensity = propensities(self.counts, len(self.rows), 0.5, 0.4)
        self.propensity = torch.tensor(propensity, dtype=torch.float32, device=device)
        backbone = (job.name, job.weights, job.preprocessing)
        self.network = Network(*backbone, self.schedule.blocks, len(self.counts)).to(device)
        precision = self.schedule.precision
        self.network.precision = getattr(
            torch, fastest_precision(device) if precision == "auto" else precision
        )
        self.learning = self.network.learning()
        groups = [{"params": [one], "peak": self._peak(key)} for key, one in self.learning.items()]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=self.network.precision == torch.float16)
        self.synchronized = group.synchronized(self.network)
        self.history: list[dict[str, Any]] = []  # epoch 0 is the head on the frozen backbone
        self.best_epoch, self.best = 0, dict[str, np.ndarray]()

    def _peak(self, key: str) -> float:
        """Pretrained weights differ twentyfold in size, so steps are relative to each tensor's."""
        if key.startswith("head."):
            return HEAD_RATE / 2
        values = self.job.weights[key.removeprefix("body.")]
        size = math.sqrt(np.square(values).mean(dtype=np.float64))
        usual = RATE_WITH_BATCH_NORM if self.network.batch_norms else RATE_WITHOUT
        return (self.schedule.learning_rate or usual) * max(size, SMALLEST_SCALE)

    def _loss(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        """Summed over the rows, and averaged over the heads."""
        targets = self.job.targets.take(np.tile(rows, len(logits)))
        every = logits[:, : len(rows)].flatten(0, 1)
        return summed_loss(self.schedule.loss, every, targets, self.propensity) / len(logits)

    def _dropout(self, rows: int, random: np.random.Generator) -> np.ndarray:
        kept = random.random((rows, self.network.head.width), np.float32) >= DROPOUT
        return kept / np.float32(1 - DROPOUT)

    def _batches(self) -> Iterator[Batch]:
        random = np.random.default_rng([self.schedule.seed, len(self.history)])
        for rows, pictures in shuffled_batches(
            self.job.pictures, self.rows, self.schedule.batch_size, random
        ):
            if len(rows) == 1:  # batch norm needs two rows
                continue
            chances, dropout = random.random((len(rows), 3)), self._dropout(len(rows), random)
            # One shape, so that batch norm sees the whole batch at once.
            own, shape = self.group.shard(np.arange(len(rows))), common_shape(pictures)
            # A worker without rows must still join the step; its picture has no loss.
            places = own if len(own) else np.arange(1)
            varied = [
                augmented(resized(pictures[place], shape), self.schedule.augment, chances[place])
                for place in places
            ]
            yield Batch(len(rows), rows[own], varied, dropout[places])

    def fit_head(self) -> None:
        """Fit the head first, or its random gradients would damage the pretrained weights."""
        start, head = time.perf_counter(), self.network.head
        prior = torch.tensor((self.counts + 0.5) / (len(self.rows) + 1))
        head.biases.data.copy_(prior.logit() if self.job.targets.schema.is_tags else prior.log())
        with self.network.training_batch_norms() as set_momentum:
            rows, vectors = self._sample(set_momentum)
            loss = self._train_head(rows, vectors) if self.group.rank == 0 else 0.0
        variance, mean = torch.var_mean(vectors, 0)
        head.norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
        fitted = self.group.gather({key: _array(one) for key, one in head.state_dict().items()})[0]
        head.load_state_dict({key: torch.tensor(one) for key, one in fitted.items()})
        self._validate(loss, start)

    @torch.no_grad()
    def _sample(self, set_momentum: Callable[[float], None]) -> tuple[np.ndarray, Tensor]:
        """Rows in order, and their vectors. The pass also adapts batch norm to the images."""
        own: list[tuple[np.ndarray, np.ndarray]] = []
        for batch in itertools.islice(self._batches(), -(-HEAD_ROWS // self.schedule.batch_size)):
            set_momentum(1 / (len(own) + 1))  # a plain mean, with no trace of the old statistics
            with self.group.sync_batch_norm():
                vectors = self.network.vectors(batch.pictures)
            own.append((batch.rows, _array(vectors[: len(batch.rows)])))
        rows, values = map(np.concatenate, zip(*self.group.concatenate(own), strict=True))
        return np.sort(rows), torch.from_numpy(values[np.argsort(rows)]).to(self.device)

    def _train_head(self, rows: np.ndarray, vectors: Tensor) -> float:
        head, random = self.network.head, np.random.default_rng(self.schedule.seed)
        optimizer = torch.optim.Adam(head.parameters(), HEAD_RATE, fused=True)
        for _ in range(max(FEWEST_HEAD_STEPS, HEAD_PASSES * len(rows) // HEAD_BATCH)):
            batch = random.choice(len(rows), min(HEAD_BATCH, len(rows)), replace=False)
            logits = head(vectors[batch], self._dropout(len(batch), random))
            loss = self._loss(logits, rows[batch]) / len(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    @property
    def rows_done(self) -> int:
        return (len(self.history) - 1) * len(self.rows)

    def epoch(self, on_progress: Callable[[int], Any]) -> None:
        start, done = time.perf_counter(), self.rows_done
        total = torch.zeros((), device=self.device)
        with self.network.training_batch_norms():
            for step, batch in enumerate(self._batches(), 1):
                progress = (done + batch.size / 2) / (self.schedule.epochs * len(self.rows))
                total += self._step(batch, learning_rate_share(progress))
                done += batch.size
                if step % STEPS_BETWEEN_REPORTS == 0:
                    on_progress(done)
        self._validate(sum(self.group.gather(float(total))) / len(self.rows), start)

    def _step(self, batch: Batch, rate: float) -> Tensor:
        for tensor in self.optimizer.param_groups:
            tensor["lr"] = rate * tensor["peak"]
        with self.group.sync_batch_norm():
            logits = self.synchronized(batch.pictures, batch.dropout)
        loss = self._loss(logits, batch.rows)
        self.scaler.scale(loss * (self.group.size / self.schedule.batch_size)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def _validate(self, training_loss: float, start: float) -> None:
        """Score the joint head on the validation rows, each in its own shape as `train` sees it."""
        blocks = self.job.pictures.blocks(self.group.shard(self.valid), self.schedule.batch_size)
        parts = self.group.concatenate(
            [_array(self.network(pictures)[0]) for _, pictures in blocks]
        )
        logits = torch.from_numpy(np.concatenate(parts)).to(self.device)
        loss = float(self._loss(logits[None], self.valid)) / len(self.valid)
        loss, training_loss = self.group.gather((loss, training_loss))[0]
        if not math.isfinite(loss + training_loss):
            raise UserError(
                f"The loss is not finite after epoch {len(self.history)}; "
                "lower --learning-rate, or add --precision float32."
            )
        value = self.job.metric(probabilities(logits, self.job.targets.schema))
        best = self.history[self.best_epoch] if self.history else None
        if best is None or (value, -loss) > (best["metric"], -best["validation_loss"]):
            self.best_epoch = len(self.history)
            self.best = {key: _array(one) for key, one in self.network.changing().items()}
        self.history.append(
            {
                "epoch": len(self.history),
                "training_loss": training_loss,
                "validation_loss": loss,
                "metric": value,
                "seconds": round(time.perf_counter() - start, 2),
            }
        )

    def checkpoint(self) -> Model:
        arrays = {CURRENT + key: _array(one) for key, one in self.network.changing().items()}
        arrays |= {BEST + key: one for key, one in self.best.items()}
        for key, one in self.learning.items():
            for moment, values in self.optimizer.state.get(one, {}).items():
                arrays[f"{OPTIMIZER}{moment}/{key}"] = _array(values)
        info = {"history": list(self.history), "best_epoch": self.best_epoch}
        return Model(arrays, info | {"scaler": self.scaler.state_dict()})

    def restore(self, state: Model) -> None:
        current = {key: torch.tensor(one) for key, one in under(CURRENT, state.arrays).items()}
        self.network.load_state_dict(current, strict=False)
        moments = {name: under(f"{OPTIMIZER}{name}/", state.arrays) for name in _MOMENTS}
        for key in moments["step"]:
            weight = self.learning[key]
            # Fused Adam ignores strides: a moment must lie in memory as its weight does.
            self.optimizer.state[weight] = {
                name: torch.empty_like(weight.new_empty(()) if name == "step" else weight).copy_(
                    torch.tensor(moments[name][key])
                )
                for name in _MOMENTS
            }
        if state.info["scaler"]:
            self.scaler.load_state_dict(state.info["scaler"])
        self.history, self.best_epoch = list(state.info["history"]), state.info["best_epoch"]
        self.best = under(BEST, state.arrays)


def learning_rate_share(progress: float) -> float:
    """A straight rise, then half a cosine down to zero at `progress` 1."""
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu().numpy(), order="C")
