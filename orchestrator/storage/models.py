"""A `Model` as a safetensors file."""

import json

import numpy as np
import safetensors
from safetensors import numpy as safetensors_numpy

from labelfleet.orchestrator.storage import files
from labelfleet.orchestrator.storage.third_party import dump_estimators, load_estimators
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Model

_INFO, _ESTIMATORS = ".info", ".estimators"


def save_model(location: str, model: Model) -> None:
    arrays = {key: np.asarray(array, order="C") for key, array in model.arrays.items()}
    arrays[_INFO] = np.frombuffer(json.dumps(model.info).encode(), np.uint8)
    if model.estimators:
        arrays[_ESTIMATORS] = np.frombuffer(dump_estimators(model.estimators), np.uint8)
    files.write_bytes(location, safetensors_numpy.save(arrays))


def load_model(location: str) -> Model:
    try:
        arrays = safetensors_numpy.load(files.read_bytes(location))
        model = Model(arrays, json.loads(arrays.pop(_INFO).tobytes()))
    except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"{location} is missing or damaged; train the run again.") from error
    if _ESTIMATORS in arrays:
        model.estimators = load_estimators(arrays.pop(_ESTIMATORS).tobytes())
    return model
