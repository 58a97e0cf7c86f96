"""Accuracy when VGG16's features are trained on in one number format and predicted from in another.

python -m benchmarks.precision [corel5k fashion] [--precisions float32 int8] [--set KEY=VALUE]
"""

import argparse
import tempfile
from dataclasses import replace

from benchmarks.public_data import data_file
from labelfleet import train
from labelfleet.orchestrator.config.loading import vary

KEY = "features.precision"


def compare(files: list[str], precisions: list[str], overrides: dict[str, str]) -> None:
    for trained in precisions:
        with tempfile.TemporaryDirectory() as out:
            run = train(files[0], out, overrides=overrides | {KEY: trained}, engine="local")
            metric = run.summary["optimize"]
            figures = {"validation": run.metrics[metric]}
            for used in precisions:
                other = replace(run, recipe=vary(run.recipe, {KEY: used}))
                figures[f"test in {used}"] = other.evaluate(files[1]).metrics[metric]
        listed = (f"{name} {value:.4f};" for name, value in figures.items())
        print(f"  trained in {trained}, {metric}:", *listed, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=["corel5k", "fashion"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    for name in given.data:
        print(name)
        files = [data_file(name, part) for part in ("train", "test")]
        compare(files, given.precisions, dict(one.split("=") for one in given.set))


if __name__ == "__main__":
    main()
