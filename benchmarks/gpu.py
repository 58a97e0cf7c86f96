"""Features, packed heads and chains on a GPU, beside plain PyTorch on the same card.

python -m benchmarks.gpu [--device cpu --scale 0.02]

Data and weights are generated, so it needs no download. A share of the peak is the plain side's
operations, over a side's seconds, over the rate of a large float16 matrix product.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import save_file
from sklearn.metrics import f1_score
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import features, growth, heads
from labelfleet import ClassifierChainEnsemble
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets

Work = Callable[[], object]
Sides = dict[str, Work]  # the first is plain PyTorch
CHAINS = 10


def seconds(work: Work) -> float:
    """Of a second call. Each work ends by copying to the host, which waits for the card."""
    work()
    return growth.seconds(work)


def peak(device: str) -> float:
    side, dtype = (8192, torch.float16) if device == "cuda" else (1024, torch.float32)
    square, products = torch.randn(side, side, dtype=dtype, device=device), 20
    taken = seconds(lambda: float(sum((square @ square)[0, 0] for _ in range(products))))
    return products * 2 * side**3 / taken


def feature_sides(engine: LocalEngine, folder: Path, scale: float) -> Sides:
    paths = features.write_photos(folder, 640, int(4096 * scale))
    file = folder / "vgg16.safetensors"
    save_file(torchvision.models.vgg16().features.state_dict(prefix="features."), file)
    backbone = load_pretrained("vgg16", ImageFeatures(weights=str(file)))
    network = features.Plain(backbone).eval().to(engine.device)
    decoders = ThreadPoolExecutor(os.cpu_count())
    files = [Path(path).read_bytes() for path in paths]
    decoding = seconds(lambda: list(decoders.map(backbone.preprocessing.pixels, files)))
    print(f"decoding alone: {len(files) / decoding:.0f} images/s")
    plain = features.loop(lambda images: network(images.to(engine.device)).cpu(), decoders.map)
    ours = features.labelfleet(backbone, "auto", engine)
    print(f"features of {len(paths)} images")
    return {"plain": lambda: plain(paths), "labelfleet": lambda: ours(paths)}


def head_sides(engine: LocalEngine, folder: Path, scale: float) -> Sides:
    x, y = growth.generate(int(50_000 * scale), 2000)
    x = np.tile(x, 15).astype(np.float32)
    targets = Targets.from_tags([str(label) for label in range(y.shape[1])], y)
    clusters = np.array_split(np.arange(y.shape[1]), heads.SETTINGS["clusters.count"])

    def plain() -> object:
        inputs, truth = (torch.tensor(one, device=engine.device).float() for one in (x, y))
        held = len(x) // 5  # as ours, which watches a fifth of the rows
        return heads.plain_loop(inputs[held:], truth[held:], inputs[:held], clusters, 256)

    def ours(pack: int) -> Work:
        recipe = load_recipe("default", heads.SETTINGS | {"clusters.pack": pack})
        return lambda: fit_model(
            Features.of(x),
            targets,
            recipe,
            engine,
            rows=RowConstraints(np.arange(len(targets)), validate=False),
        )

    print(f"{len(clusters)} dense heads on {x.shape}")
    return {"plain": plain, "labelfleet": ours(1), "labelfleet, one pack": ours(len(clusters))}


def plain_chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """All links as one masked layer, by L-BFGS, and then the chain's answers for `x`."""
    inputs, width = torch.cat([x, y], 1), x.shape[1]
    mask = torch.ones(inputs.shape[1], y.shape[1], device=x.device).triu(1 - width)
    weights, bias = (torch.zeros_like(like, requires_grad=True) for like in (mask, y[0]))
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = inputs @ (weights * mask) + bias
        misfit = functional.binary_cross_entropy_with_logits(logits, y, reduction="sum")
        total = (misfit + weights.square().sum() / 2) / len(x)
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        logits = x @ weights[:width] + bias
        for link in range(y.shape[1]):
            logits += (logits[:, link, None] > 0) * (weights * mask)[width + link]
    return logits > 0


def chain_sides(engine: LocalEngine, folder: Path, scale: float) -> Sides:
    x, y = growth.generate(int(100_000 * scale), 128)
    share = {"gpus_per_task": None if engine.device == "cuda" else 0}
    ensemble = ClassifierChainEnsemble(n_chains=CHAINS, random_state=0, **share)

    def ours() -> np.ndarray:
        return ensemble.fit(x, y.astype(int)).predict(x)

    def plain() -> np.ndarray:
        inputs, truth = (torch.tensor(one, device=engine.device).float() for one in (x, y))
        votes = torch.zeros_like(truth)
        for order in ensemble.orders_:
            votes[:, order] += plain_chain(inputs, truth[:, order])
        return (votes > CHAINS / 2).cpu().numpy()

    fits = (f"{f1_score(y, side(), average='micro'):.4f}" for side in (ours, plain))
    print(f"{CHAINS} chains on {x.shape}; micro-F1 of the training rows, ours and plain:", *fits)
    return {"plain": plain, "labelfleet": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of rows")
    given = parser.parse_args()
    engine = LocalEngine(None if given.device == "cuda" else 0)
    if engine.device != given.device:
        parser.error("There is no GPU. `--device cpu --scale 0.02` tries the script without one.")
    best = peak(engine.device)
    name = torch.cuda.get_device_name() if engine.device == "cuda" else "CPU"
    print(f"{name}: peak {best / 1e12:.2f} TFLOP/s")
    for build in (feature_sides, head_sides, chain_sides):
        with tempfile.TemporaryDirectory() as folder:
            sides = build(engine, Path(folder), given.scale)
            with FlopCounterMode(display=False) as counter:
                sides["plain"]()
            times = {side: seconds(work) for side, work in sides.items()}
        for side, taken in times.items():
            share = counter.get_total_flops() / taken / best
            print(
                f"  {side}: {taken:.2f} s, {times['plain'] / taken:.2f}x, {share:.1%} of the peak"
            )


if __name__ == "__main__":
    main()
