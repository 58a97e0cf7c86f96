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
LINE_TOL = 0.3  # a line search ends once the derivative is down to this share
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

    labels: np.ndarray  # (rows, k) float32, 0 or 1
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
        # Compacting copies the other problems' state, so wait until several have converged.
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
        self.mask, self.labels = device.put(mask), device.put(problems.labels)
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
        bias_newton = bias_gradient / self.hessian_sum - self._dot(self.centre, newton)
        decrement = self._total(self._dot(gradient, newton) + bias_gradient * bias_newton)
        if self.direction is None:
            self.direction, self.bias_direction = -newton, -bias_newton
        else:  # Polak-Ribière, which tolerates a changing preconditioner
            overlap = self._dot(self.gradient, newton) + self.bias_gradient * bias_newton
            beta = (decrement - self._total(overlap)) / (self.decrement + TINY)
            beta = self.xp.clip(beta, 0, 10)
            self.direction = beta * self.direction - newton
            self.bias_direction = beta * self.bias_direction - bias_newton
        self.gradient: Any = gradient
        self.bias_gradient: Any = bias_gradient
        self.decrement: Any = decrement
        return decrement / self._total(self.hessian_sum)

    def step(self) -> None:
        """A line search: move until the directional derivative is nearly zero."""
        xp = self.xp
        derivative = (
            self._dot(self.gradient, self.direction) + self.bias_gradient * self.bias_direction
        )
        derivative = self._total(derivative)
        change = self._forward(self.direction, self.bias_direction)
        squared = change * change
        penalty_derivative = self.penalty * self._total(self._dot(self.weights, self.direction))
        penalty_curvature = (
            self.penalty * self._total(self._dot(self.direction, self.direction)) + TINY
        )
        curvature = self._curvature(change, squared)
        rms_change = (
            xp.sqrt(self._total(self._sums(squared)) / (len(squared) * self.classes)) + TINY
        )
        # The direction may point uphill, and then the step goes the other way.
        sign, initial_rate = -xp.sign(derivative), abs(derivative)
        length = xp.minimum(initial_rate / (curvature + penalty_curvature), MAX_MOVE / rms_change)
        low, high = 0 * length, 0 * length + np.inf
        for trial in range(LINE_TRIALS):
            size = sign * length
            logits = change * size
            logits += self.logits
            self._evaluate(logits)
            derivative = sign * (
                self._total(self._dot(self.residual, change))
                + penalty_derivative
                + size * penalty_curvature
            )
            accepted = abs(derivative) <= LINE_TOL * initial_rate
            if trial == LINE_TRIALS - 1 or accepted.all():
                break
            low, high = (
                xp.where(derivative < 0, length, low),
                xp.where(derivative < 0, high, length),
            )
            guess = length - derivative / (self._curvature(change, squared) + penalty_curvature)
            guess = xp.minimum(guess, 4 * length)
            guess = xp.where((low < guess) & (guess < high), guess, (low + high) / 2)
            length = xp.where(accepted | xp.isinf(guess), length, guess)
        self.logits = logits
        self.weights += size * self.direction
        self.bias += size * self.bias_direction
        self.drift += length * xp.sqrt(curvature / self._total(self.hessian_sum))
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
            proba = xp.clip(logits - xp.amax(logits, 1)[:, None], -MAX_LOGIT, 0)
            xp.exp(proba, out=proba)
            proba /= xp.einsum("nk->n", proba)[:, None]
        else:
            proba = xp.clip(logits, -MAX_LOGIT, MAX_LOGIT)
            xp.exp(proba, out=proba)
            proba /= proba + 1
        self.residual = proba - self.labels
        if self.known is not None:
            self.residual *= self.known
            proba *= self.known
        self.proba = proba
        self.hessian = 1 - proba
        self.hessian *= proba

    def _curvature(self, change: Any, squared: Any) -> Any:
        """The second derivative of the loss along a change of the logits."""
        if not self.softmax:
            return self._dot(self.hessian, squared)
        spread = change - self.xp.einsum("nk,nk->n", self.proba, change)[:, None]
        return self._total(self._dot(self.proba, spread * spread))

    def _precondition(self) -> None:
        """The Hessian's diagonal, with each column centred on its Hessian-weighted mean."""
        self.hessian_sum = self._sums(self.hessian) + 1e-4
        moments = [part.moments(self.hessian, self.hessian_sum) for part in self.parts]
        self.centre, spread = (self._join(pieces) for pieces in zip(*moments, strict=True))
        self.scale = self.mask / (spread + self.penalty)
        self.drift: Any = 0 * self._total(self.hessian_sum)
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
