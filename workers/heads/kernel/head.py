"""The kernel head as a learner: one factorization, from which each cluster solves its labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from labelfleet.workers.features import Matrix
from labelfleet.workers.heads.kernel import calibration, preparation
from labelfleet.workers.heads.kernel.algebra import product
from labelfleet.workers.heads.kernel.basis import Settings
from labelfleet.workers.heads.kernel.space import kernel
from labelfleet.workers.heads.scaling import tensor
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Job, Learner, Model, Runner, Shared, TrainingData, UnitResult


@dataclass(frozen=True)
class KernelHead(Settings, Learner):
    @property
    def prepares(self) -> bool:
        return True

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        settings = self.resolved(data.features)
        if settings.is_exact(data):
            return preparation.prepare_exact(settings, data, seed, device)
        runner = preparation.InProcess(device)
        shared: Shared = preparation.prepare_landmarks(settings, runner, data, data, seed)
        return shared

    def prepare_in_tasks(self, runner: Runner, data: TrainingData, handle: Any, seed: int) -> Any:
        settings = self.resolved(data.features)
        if len(data.features) < 2 * preparation.FEWEST_MACHINE_ROWS or settings.is_exact(data):
            return super().prepare_in_tasks(runner, data, handle, seed)
        return preparation.prepare_landmarks(settings, runner, data, handle, seed)

    def fit_and_validate(self, job: Job) -> UnitResult:
        columns = job.unit.columns
        coefficients, values = job.shared.scratch["system"].solve(job.data, columns, job.device)
        arrays = {
            "coefficients": np.ascontiguousarray(coefficients.cpu().numpy()),
            "terms": preparation.frequency_terms(job.data, columns),
            "curve": job.shared.model.arrays["curve"],
        }
        return UnitResult(Model(arrays), _probabilities(arrays, values))

    def embed(self, shared: Model, block: Matrix, device: str) -> Tensor:
        return kernel(shared.arrays, shared.info["gamma"], block, device)

    def score(self, model: Model, schema: Schema, embedded: Tensor, device: str) -> np.ndarray:
        coefficients = tensor(model.arrays["coefficients"], device)
        return _probabilities(model.arrays, product(embedded, coefficients.T))


def _probabilities(arrays: dict[str, np.ndarray], values: Tensor) -> np.ndarray:
    terms = tensor(arrays["terms"], str(values.device))
    return calibration.probabilities(arrays["curve"], terms, values).cpu().numpy()
