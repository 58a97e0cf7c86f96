"""A pretrained sentence encoder, run by ONNX Runtime."""

from collections.abc import Sequence

import numpy as np

from labelfleet.workers.threads import granted_threads

MOST_TOKENS = 256  # the rest of a longer text is cut
BATCH_ROWS = 32


def embed_texts(
    model: np.ndarray, tokenizer: str, texts: Sequence[str], *, device: str
) -> np.ndarray:
    """(texts, width) float16 mean token vectors of unit length. `model` holds an ONNX file."""
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = granted_threads()
    session = onnxruntime.InferenceSession(model.tobytes(), options, ["CPUExecutionProvider"])
    splitter, vectors = Tokenizer.from_str(tokenizer), []
    splitter.enable_truncation(MOST_TOKENS)
    splitter.no_padding()
    for start in range(0, len(texts), BATCH_ROWS):
        rows = [splitter.encode(text).ids for text in texts[start : start + BATCH_ROWS]]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        inputs = {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": 0 * ids}
        tokens = session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})[0]
        sums = np.einsum("rtw,rt->rw", tokens, mask.astype(np.float32))
        vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(vectors).astype(np.float16)
