import csv

import pytest
import timm
import torch
from safetensors.torch import save_file

from labelfleet import finetune


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    """The file of a timm model's untrained weights."""
    folder = tmp_path_factory.mktemp("untrained")

    def file(name):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            options = {"zero_init_last": False} if "resnet" in name else {}
            save_file(
                timm.create_model(name, **options).state_dict(), folder / f"{name}.safetensors"
            )
        return str(folder / f"{name}.safetensors")

    return file


@pytest.fixture(scope="session")
def small(random_weights):
    """Options under which an epoch takes a fraction of a second."""
    weights = random_weights("test_resnet")
    return {"backbone": "test_resnet", "weights": weights, "size": 32, "engine": "local"}


@pytest.fixture(scope="session")
def tuned(pictures, small, tmp_path_factory):
    """A fine-tuned folder, read-only, and its summary."""
    out = tmp_path_factory.mktemp("tuned")
    return out, finetune(pictures, out / "net", epochs=4, cache=out / "cache", **small)


@pytest.fixture
def patients(pictures, tmp_path):
    """Multi-dimensional targets, with three pictures to a patient."""
    with pictures.open() as file:
        rows = list(csv.DictReader(file))
    lines = [("image", "patient", "ink", "amount")]
    for number, row in enumerate(rows):
        tags = row["labels"].split(";")
        ink = "white" if "white" in tags else "red" if "red" in tags else "other"
        count = "" if number == 4 else "few" if len(tags) < 4 else "many"
        lines.append((pictures.parent / row["image"], f"p{number // 3}", ink, count))
    with (tmp_path / "patients.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return tmp_path / "patients.csv"
