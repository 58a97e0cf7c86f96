"""Many L2-penalised logistic regressions on one design matrix, solved together.

Each problem minimises |w|² / 2C + its summed log loss, with a free intercept, as scikit-learn's
`LogisticRegression` does. The method is conjugate gradients with a Newton line search. An
iteration costs two matrix products, whatever the number of problems, and no logarithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labelfleet.workers.chains.design import Device, Part, forward

TINY = 1e-30
MAX_LOGIT = 30.0  # keeps exp() finite, and products clear of slow denormal numbers
MAX_MOVE = 4.0  # of the logits in the first trial of a step: root mean square
FLAT_ENOUGH = 0.3  # a line search ends once the slope is down to this share
LINE_TRIALS = 12
STALE_AFTER = 1.5  # movement of the logits that calls for a new preconditioner


@dataclass(frozen=True)
class Settings:
    C: float = 1.0
    tol: float = 0.02  # estimated error of the logits: root mean square, weighted by p(1 - p)
    max_iter: int = 1000


@dataclass(frozen=True)
class Problems:
    """k binary problems or, with `softmax`, the k classes of one problem."""

    answers: np.ndarray  # (rows, k) float32, 0 or 1
    known: np.ndarray | None  # (rows, k or 1) float32: 0 leaves a row out of the loss
    visible: np.ndarray  # (k,) each problem reads only this many leading columns of the design
    softmax: bool = False


@dataclass(frozen=True)
class Solution:
    weights: np.ndarray  # (design columns, k)
    bias: np.ndarray  # (k,)
    converged: np.ndarray  # (k,) bool
    iterations: int


def solve(
    parts: Sequence[Part],
    problems: Problems,
    weights: np.ndarray,
    bias: np.ndarray,
    settings: Settings,
    device: Device,
) -> Solution:
    """Descend from `weights` and `bias`. A problem leaves the batch once it has converged."""
    descent = _Descent(parts, problems, weights, bias, 1 / settings.C, device)
    weights, bias = np.empty_like(weights), np.empty_like(bias)
    converged, active = np.zeros(len(bias), bool), np.arange(len(bias))
    for iteration in range(settings.max_iter + 1):
        done = device.get(descent.measure() <= settings.tol**2)
        # Leaving copies the state of the rest, so wait for company.
        if iteration == settings.max_iter or done.mean() >= 0.2:
            weights[:, active], bias[active] = device.get(descent.weights), device.get(descent.bias)
            converged[active] = done
            if iteration == settings.max_iter or done.all():
                break
            descent.keep(np.flatnonzero(~done))
            active = active[~done]
        descent.step()
    return Solution(weights, bias, converged, iteration)


class _Descent:
    """The state of the search. The last axis of every array runs over the problems."""

    def __init__(
        self,
        parts: Sequence[Part],
        problems: Problems,
        weights: np.ndarray,
        bias: np.ndarray,
        penalty: float,
        device: Device,
    ) -> None:
        self.parts, self.penalty, self.softmax = parts, penalty, problems.softmax
        self.classes = len(bias) if problems.softmax else 1
        self.device, self.xp = device, device.xp
        mask = (np.arange(len(weights))[:, None] < problems.visible).astype(np.float32)
        self.mask, self.answers = device.put(mask), device.put(problems.answers)
        self.known = None if problems.known is None else device.put(problems.known)
        self.weights, self.bias = device.put(weights * mask), device.put(bias.copy())
        self.logits = self._forward(self.weights, self.bias)
        self._evaluate(self.logits)
        self.stale = True
        self.direction: Any = None

    def measure(self) -> Any:
        """Find the next direction; return each problem's estimated squared error."""
        if self.stale:
            self._precondition()
        gradient = self._join([part.backward(self.residual) for part in self.parts])
        gradient += self.penalty * self.weights
        bias_gradient = self._sums(self.residual)
        newton = (gradient - self.centre * bias_gradient) * self.scale
        bias_newton = bias_gradient / self.mass - self._dot(self.centre, newton)
        decrement = self._total(self._dot(gradient, newton) + bias_gradient * bias_newton)
        if self.direction is None:
            self.direction, self.bias_direction = -newton, -bias_newton
        else:  # Polak-Ribière, which tolerates a changing preconditioner
            overlap = self._dot(self.gradient, newton) + self.bias_gradient * bias_newton
            carry = (decrement - self._total(overlap)) / (self.decrement + TINY)
            carry = self.xp.clip(carry, 0, 10)
            self.direction = carry * self.direction - newton
            self.bias_direction = carry * self.bias_direction - bias_newton
        self.gradient: Any = gradient
        self.bias_gradient: Any = bias_gradient
        self.decrement: Any = decrement
        return decrement / self._total(self.mass)

    def step(self) -> None:
        """Move to where the slope along the direction is nearly zero."""
        xp = self.xp
        slope = self._dot(self.gradient, self.direction) + self.bias_gradient * self.bias_direction
        slope = self._total(slope)
        change = self._forward(self.direction, self.bias_direction)
        squared = change * change
        pull = self.penalty * self._total(self._dot(self.weights, self.direction))
        stiffness = self.penalty * self._total(self._dot(self.direction, self.direction)) + TINY
        bend = self._bend(change, squared)
        reach = xp.sqrt(self._total(self._sums(squared)) / (len(squared) * self.classes)) + TINY
        # Lengths count downhill, which is backwards where the direction points uphill.
        sign, steepness = -xp.sign(slope), abs(slope)
        length = xp.minimum(steepness / (bend + stiffness), MAX_MOVE / reach)
        short, long = 0 * length, 0 * length + np.inf
        for trial in range(LINE_TRIALS):
            size = sign * length
            logits = change * size
            logits += self.logits
            self._evaluate(logits)
            slope = sign * (self._total(self._dot(self.residual, change)) + pull + size * stiffness)
            settled = abs(slope) <= FLAT_ENOUGH * steepness
            if trial == LINE_TRIALS - 1 or settled.all():
                break
            short, long = xp.where(slope < 0, length, short), xp.where(slope < 0, long, length)
            guess = length - slope / (self._bend(change, squared) + stiffness)
            guess = xp.minimum(guess, 4 * length)
            guess = xp.where((short < guess) & (guess < long), guess, (short + long) / 2)
            length = xp.where(settled | xp.isinf(guess), length, guess)
        self.logits = logits
        self.weights += size * self.direction
        self.bias += size * self.bias_direction
        self.drift += length * xp.sqrt(bend / self._total(self.mass))
        self.stale = bool(xp.amax(self.drift) > STALE_AFTER)

    def keep(self, problems: np.ndarray) -> None:
        count, chosen = len(self.bias), self.device.put(problems)
        for name, value in vars(self).items():
            if isinstance(value, type(chosen)) and value.shape[-1] == count:
                # `take` leaves the rows contiguous, as sparse products need; indexing does not.
                kept = value.take(chosen, -1) if self.xp is np else value.index_select(-1, chosen)
                setattr(self, name, kept)

    def _evaluate(self, logits: Any) -> None:
        xp = self.xp
        if self.softmax:
            chance = xp.clip(logits - xp.amax(logits, 1)[:, None], -MAX_LOGIT, 0)
            xp.exp(chance, out=chance)
            chance /= xp.einsum("nk->n", chance)[:, None]
        else:
            chance = xp.clip(logits, -MAX_LOGIT, MAX_LOGIT)
            xp.exp(chance, out=chance)
            chance /= chance + 1
        self.residual = chance - self.answers
        if self.known is not None:
            self.residual *= self.known
            chance *= self.known
        self.chance = chance
        self.curvature = 1 - chance
        self.curvature *= chance

    def _bend(self, change: Any, squared: Any) -> Any:
        """The second derivative of the loss along a change of the logits."""
        if not self.softmax:
            return self._dot(self.curvature, squared)
        spread = change - self.xp.einsum("nk,nk->n", self.chance, change)[:, None]
        return self._total(self._dot(self.chance, spread * spread))

    def _precondition(self) -> None:
        """The Hessian's diagonal, as if each column were centred where the problem is unsure."""
        self.mass = self._sums(self.curvature) + 1e-4
        moments = [part.moments(self.curvature, self.mass) for part in self.parts]
        self.centre, spread = (self._join(pieces) for pieces in zip(*moments, strict=True))
        self.scale = self.mask / (spread + self.penalty)
        self.drift: Any = 0 * self._total(self.mass)
        self.stale = False

    def _forward(self, weights: Any, bias: Any) -> Any:
        logits = forward(self.parts, weights)
        logits += bias
        return logits

    def _join(self, pieces: Sequence[Any]) -> Any:
        return pieces[0] if len(pieces) == 1 else self.xp.concatenate(pieces)

    def _dot(self, left: Any, right: Any) -> Any:
        return self.xp.einsum("nk,nk->k", left, right)

    def _sums(self, matrix: Any) -> Any:
        return self.xp.einsum("nk->k", matrix)

    def _total(self, per_column: Any) -> Any:
        """The classes of a softmax are one problem, and move by one step."""
        return per_column.sum()[None] if self.softmax else per_column
