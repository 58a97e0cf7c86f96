"""One worker's fine-tuning: fit the head, then train epoch by epoch and keep the best.

Every worker draws the same batches from the seed and takes its part of each, so neither the
number of workers nor a resumption changes what is learned.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.errors import UserError
from workers.finetuning import pictures as picture_tools
from workers.finetuning.assignment import (
    BEST,
    CURRENT,
    OPTIMIZER,
    Advanced,
    Assignment,
    Checkpoint,
    Finished,
    Notify,
    Started,
    under,
)
from workers.finetuning.network import Network
from workers.finetuning.team import Team
from workers.heads.neural import _log_softmax, shuffled_batches, summed_loss
from workers.propensity import propensities
from workers.runtime import fastest_precision, is_out_of_memory
from workers.units import Model

HEAD_ROWS = 8192  # the most that the head is first fitted on
HEAD_STEPS, HEAD_BATCH, HEAD_CHECK = 600, 128, 25
HEAD_RATE = 0.02
WARM_UP = 0.1  # of the whole schedule
SMALLEST_SCALE = 0.01  # of a tensor, for its learning rate: some start at zero
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def fine_tune(
    assignment: Assignment, team: Team, state: Model | None, notify: Notify, *, device: str
) -> None:
    """Go on from the checkpoint `state`, if any. The result is the last checkpoint's BEST."""
    try:
        _fine_tune(assignment, team, state, notify, device)
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"A worker ran out of memory ({device}); lower --batch-size, --size or --blocks."
            ) from None
        raise


def _fine_tune(
    assignment: Assignment, team: Team, state: Model | None, notify: Notify, device: str
) -> None:
    tell = notify if team.rank == 0 else lambda event: None
    tell(Started(len(state.info["history"]) - 1 if state else 0))
    trainer = Trainer(assignment, team, device)
    if state is None:
        trainer.fit_head()
        tell(Checkpoint(trainer.checkpoint()))
    else:
        trainer.restore(state)
    while len(trainer.history) <= assignment.schedule.epochs:
        trainer.epoch(lambda rows: tell(Advanced(rows)))
        if team.rank == 0:
            tell(Checkpoint(trainer.checkpoint()))
    digest = hashlib.sha256()
    for weight in trainer.network.state_dict().values():
        digest.update(_array(weight).tobytes())
    notify(Finished(digest.hexdigest()[:32]))


class Trainer:
    def __init__(self, assignment: Assignment, team: Team, device: str) -> None:
        self.job, self.schedule = assignment, assignment.schedule
        self.team, self.device = team, device
        self.rows = np.flatnonzero(~assignment.watched)
        self.watch = np.flatnonzero(assignment.watched)
        self.counts = assignment.targets.take(self.rows).counts()
        propensity = propensities(self.counts, len(self.rows), 0.5, 0.4)
        self.propensity = torch.tensor(propensity, dtype=torch.float32, device=device)
        self.network = Network(
            assignment.name, assignment.weights, assignment.preprocessing, len(self.counts)
        ).to(device)
        self.network.unfreeze(self.schedule.blocks)
        precision = self.schedule.precision
        self.network.precision = getattr(
            torch, fastest_precision(device) if precision == "auto" else precision
        )
        self.learning = self.network.learning()
        groups = [{"params": [one], "peak": self._peak(key)} for key, one in self.learning.items()]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=self.network.precision == torch.float16)
        self.synchronized = team.synchronized(self.network)
        self.history: list[dict[str, Any]] = []  # epoch 0 is the head on the frozen backbone
        self.best_epoch, self.best = 0, dict[str, np.ndarray]()

    def _peak(self, key: str) -> float:
        """Pretrained weights differ twentyfold in size, so steps are relative to each tensor's."""
        if key.startswith("head."):
            return HEAD_RATE / 4
        values = self.job.weights[key.removeprefix("body.")]
        size = math.sqrt(np.square(values).mean(dtype=np.float64))
        return self.schedule.learning_rate * max(size, SMALLEST_SCALE)

    def _loss(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return summed_loss(self.schedule.loss, logits, self.job.targets.take(rows), self.propensity)

    @torch.no_grad()
    def _vectors(self, rows: np.ndarray) -> Tensor:
        """Each worker computes a part, and gets all."""
        blocks = self.job.pictures.blocks(self.team.share(rows), self.schedule.batch_size)
        own = [self.network.vectors(pictures).cpu().numpy() for _, pictures in blocks]
        parts = [part for parts in self.team.gather(own) for part in parts]
        return torch.from_numpy(np.concatenate(parts)).to(self.device)

    def fit_head(self) -> None:
        """A random head's gradients would undo what the backbone knows."""
        start, head = time.perf_counter(), self.network.head
        random = np.random.default_rng([self.schedule.seed, 0])
        rows = np.sort(random.permutation(self.rows)[:HEAD_ROWS])
        vectors, watched = self._vectors(rows), self._vectors(self.watch)
        deviation, mean = torch.std_mean(vectors, 0, correction=0)
        head.centre.copy_(mean)
        # Rows of about length 4, in which no nearly constant feature is blown up.
        head.factor.copy_(8 / len(mean) ** 0.5 / (deviation + deviation.mean() + 1e-6))
        prior = torch.tensor((self.counts + 0.5) / (len(self.rows) + 1))
        head.bias.data.copy_(prior.logit() if self.job.targets.schema.is_tags else prior.log())
        if self.team.rank == 0:
            self._descend(vectors, rows, watched, random)
        fitted = self.team.gather({key: _array(one) for key, one in head.state_dict().items()})[0]
        head.load_state_dict({key: torch.tensor(one) for key, one in fitted.items()})
        with torch.no_grad():
            loss = float(self._loss(head(vectors[:HEAD_BATCH]), rows[:HEAD_BATCH]))
        self._record(loss / len(rows[:HEAD_BATCH]), watched, start)

    def _descend(
        self, vectors: Tensor, rows: np.ndarray, watched: Tensor, random: np.random.Generator
    ) -> None:
        """Train the head until the watched rows' loss stops falling."""
        head, lowest = self.network.head, math.inf
        optimizer = torch.optim.Adam(head.parameters(), HEAD_RATE, fused=True)
        for _ in range(HEAD_STEPS // HEAD_CHECK):
            for _ in range(HEAD_CHECK):
                batch = random.choice(len(rows), min(HEAD_BATCH, len(rows)), replace=False)
                (self._loss(head(vectors[batch]), rows[batch]) / len(batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                loss = float(self._loss(head(watched), self.watch))
            if not loss < lowest:
                return
            lowest = loss

    def epoch(self, advance: Callable[[int], Any]) -> None:
        start, done = time.perf_counter(), (len(self.history) - 1) * len(self.rows)
        total = torch.zeros((), device=self.device)
        for size, rows, pictures in self._batches():
            rate = learning_rate_share((done + size / 2) / (self.schedule.epochs * len(self.rows)))
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["peak"]
            loss = self._loss(self.synchronized(pictures)[: len(rows)], rows)
            self.scaler.scale(loss * (self.team.size / size)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            total += loss.detach()
            done += size
            advance(size)
        mean = sum(self.team.gather(float(total))) / len(self.rows)
        self._record(mean, self._vectors(self.watch), start)

    def _batches(self) -> Iterator[tuple[int, np.ndarray, Sequence[np.ndarray]]]:
        """The size of each batch, and this worker's rows and pictures of it."""
        random = np.random.default_rng([self.schedule.seed, len(self.history)])
        for rows, window in shuffled_batches(self.job.pictures, self.rows, len(self.rows), random):
            for batch in picture_tools.batches(window, self.schedule.batch_size, random):
                chances, own = (
                    random.random((len(batch), 3)),
                    self.team.share(np.arange(len(batch))),
                )
                pictures = [
                    picture_tools.augmented(window[batch[i]], self.schedule.augment, chances[i])
                    for i in own
                ]
                # A worker without rows must still join the step, with a gradient of zero.
                yield len(batch), rows[batch[own]], pictures or [window[batch[0]]]

    @torch.no_grad()
    def _record(self, training_loss: float, watched: Tensor, start: float) -> None:
        logits, schema = self.network.head(watched), self.job.targets.schema
        loss = float(self._loss(logits, self.watch)) / len(self.watch)
        loss, training_loss = self.team.gather((loss, training_loss))[0]
        if not math.isfinite(loss + training_loss):
            raise UserError(
                f"The loss is not finite after epoch {len(self.history)}; "
                "lower --learning-rate, or add --precision float32."
            )
        scores = logits.sigmoid() if schema.is_tags else _log_softmax(logits, schema).exp()
        value = self.job.judge(scores.cpu().numpy())
        best = self.history[self.best_epoch] if self.history else None
        if best is None or (value, -loss) > (best["metric"], -best["validation_loss"]):
            self.best_epoch = len(self.history)
            self.best = {key: _array(one) for key, one in self.learning.items()}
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
        current = self.learning | dict(self.network.head.named_buffers("head"))
        arrays = {CURRENT + key: _array(one) for key, one in current.items()}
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
