"""A model's files, from the Hugging Face hub or a local folder."""

import logging
import os

import huggingface_hub

from labelfleet.workers.errors import Option, UserError

log = logging.getLogger(__name__)


def model_file(repository: str, file: str) -> str:
    if os.path.isdir(repository):
        return os.path.join(repository, file)
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):  # asking the hub again would need the network
        return cached
    log.info("Downloading %s of %s.", file, repository)
    try:
        return str(huggingface_hub.hf_hub_download(repository, file))
    except OSError as error:
        raise UserError(
            f"{repository} is no local folder, and the Hugging Face hub did not give its {file} "
            f"({type(error).__name__}). Check the name and the network, or give a local file in ",
            *(Option("features.weights"), "."),
        ) from error
