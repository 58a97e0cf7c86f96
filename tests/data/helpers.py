import numpy as np
from PIL import Image

from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset


def read(folder, text, name="labels.csv", layout=None, **options):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(path, DataOptions(**options), layout)


def answers(targets):
    """Each row's tags, sorted, or its `target=class` pairs."""
    schema = targets.schema
    outputs = schema.names
    if not schema.is_tags:
        pairs = zip(schema.names, schema.classes, strict=True)
        outputs = [f"{name}={value}" for name, classes in pairs for value in classes]
    return [sorted(outputs[i] for i in np.flatnonzero(row)) for row in targets.positives.toarray()]


def save_image(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (shade, 0, 0)).save(path)
