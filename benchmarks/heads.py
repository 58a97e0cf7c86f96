"""Ten dense cluster heads on Corel5k's vectors, beside a plain PyTorch loop over the same heads.

python -m benchmarks.heads

Both train on the same rows for ten epochs. F1 is on the held-out fold, at a tuned threshold.
"""

import time

import numpy as np
import torch
from torch import nn

from benchmarks.public_data import training_features
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitting import fit_problem
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.orchestrator.scoring.decisions import tune_rule

EPOCHS = 10
SETTINGS = {
    "head": {"kind": "dense", "epochs": EPOCHS, "patience": EPOCHS},
    "clusters.count": 10,
    "validation.refit": False,
}


def plain_loop(
    x: torch.Tensor, y: torch.Tensor, new: torch.Tensor, clusters: list[np.ndarray], batch: int
) -> np.ndarray:
    scores = np.zeros((len(new), y.shape[1]), np.float32)
    for columns in clusters:
        layers = [nn.Linear(x.shape[1], 512), nn.ReLU(), nn.Dropout(0.2)]
        head = nn.Sequential(*layers, nn.Linear(512, len(columns))).to(x.device)
        truth = y[:, columns]
        optimizer = torch.optim.Adam(head.parameters(), 1e-3)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(x), device=x.device).split(batch):
                optimizer.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(
                    head(x[rows]), truth[rows]
                ).backward()
                optimizer.step()
        scores[:, columns] = head.eval()(new).sigmoid().detach().cpu().numpy()
    return scores


def main() -> None:
    recipe = load_recipe("default", SETTINGS)
    problem, features = training_features("corel5k", recipe)
    torch.manual_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # its first use imports much
    start = time.perf_counter()
    fitted = fit_problem(problem, features, recipe, LocalEngine(gpus_per_task=0))
    own, held = time.perf_counter() - start, fitted.held_out.rows
    truth, rows = problem.targets.take(held), np.setdiff1d(np.arange(len(features)), held)

    def f1(scores: np.ndarray) -> float:
        rule = tune_rule(scores, truth, "samples_f1")
        decisions = rule.decide(scores, truth.schema)
        return float(DECISION_METRICS["samples_f1"](Counts.of(decisions, truth)))

    print(f"labelfleet: {own:.1f} s, samples_f1 {f1(fitted.held_out.scores):.4f}")
    x = torch.from_numpy(features.take(np.arange(len(features)))).float()
    x = (x - x[rows].mean(0)) / (x[rows].std(0) + 1e-6)
    y = torch.from_numpy(problem.targets.positives.toarray()).float()
    for batch in (64, 256):
        start = time.perf_counter()
        scores = plain_loop(x[rows], y[rows], x[held], fitted.members[0].columns, batch)
        seconds = time.perf_counter() - start
        print(
            f"plain, batches of {batch}: {seconds:.1f} s, samples_f1 {f1(scores):.4f}",
            f"({seconds / own:.2f}x)",
        )


if __name__ == "__main__":
    main()
