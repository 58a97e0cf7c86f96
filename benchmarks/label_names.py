"""What the labels' names add to `best` on Corel5k's test split, from 100 training photos.

python -m benchmarks.label_names [--photos 100] [--draws 3]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.public_data import data_file
from labelfleet import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--draws", type=int, default=3)
    options, source = parser.parse_args(), Path(data_file("corel5k", "train"))
    rows, found = pd.read_csv(source, keep_default_na=False), []
    names = sorted({name for cell in rows["labels"] for name in cell.split(";") if name})
    with tempfile.TemporaryDirectory() as folder:
        every, shuffled = Path(folder, "names.txt"), Path(folder, "shuffled.csv")
        every.write_text("\n".join(names))
        others = np.random.default_rng(0).permutation(names)
        pd.DataFrame({"id": names, "name": others}).to_csv(shuffled, index=False)
        variants = {
            "names": {},
            "no names": {"overrides": {"features.names": False}},
            "shuffled names": {"label_names": shuffled},
            "names, and all 260 as new labels": {"new_labels": every},
        }
        for draw in range(options.draws):
            few = rows.sample(options.photos, random_state=draw)
            common = {
                "recipe": "best",
                "images": source.parent,
                "overwrite": True,
                "engine": "local",
            }
            for variant, own in variants.items():
                run = train(few, Path(folder, "run"), **common, **own)
                metrics = run.evaluate(data_file("corel5k", "test")).metrics
                found.append({"variant": variant, **metrics})
    means = pd.DataFrame(found).groupby("variant", sort=False).mean()
    print(means[["samples_f1", "label_f1", "map"]].round(3))


if __name__ == "__main__":
    main()
