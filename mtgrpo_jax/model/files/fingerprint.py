"""A digest of a model's weights that takes seconds at any size, and does not depend on how files hold them.

A small model is hashed whole. Of a large one, every tensor is hashed at evenly spaced places, since training changes a
matrix all over. The token tables are read whole, since training may change only a few of their rows.

Checkpoints store the digest. Any change to what is hashed, the constants included, needs a new `VERSION`, and the old
one must still be computed for the checkpoints that have it.
"""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from mtgrpo_jax.model.files.tensor_files import EMBEDDING, HEAD, StoredTensor

VERSION = "v1"
_WHOLE_MODEL = 2**30  # bytes, as are the next three
_WHOLE_TABLE = 3 * 2**30
_BLOCK = 2**24
_SAMPLE = 2**12
_SAMPLES = 2**15  # shared equally among the tensors
_THREADS = 16  # they mostly wait for the disk


def fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    is_small = sum(tensor.size for tensor in tensors.values()) <= _WHOLE_MODEL

    def digest(name: str) -> bytes:
        tensor = tensors[name]
        is_whole = is_small or (name in (EMBEDDING, HEAD) and tensor.size <= _WHOLE_TABLE)
        experts = tensor.shape[0] if len(tensor.shape) > 2 else 0  # one of them may have been trained alone
        samples = max(2, experts, _SAMPLES // len(tensors))
        if is_whole or tensor.size <= samples * _SAMPLE:
            spans = [(start, min(_BLOCK, tensor.size - start)) for start in range(0, tensor.size, _BLOCK)]
        else:
            spans = [(number * (tensor.size - _SAMPLE) // (samples - 1), _SAMPLE) for number in range(samples)]
        hashed = hashlib.sha256(json.dumps([name, tensor.dtype, tensor.shape]).encode())
        with tensor.path.open("rb") as file:
            for start, size in spans:
                file.seek(tensor.start + start)
                hashed.update(file.read(size))
        return hashed.digest()

    with ThreadPoolExecutor(_THREADS) as pool:
        return f"{VERSION}:{hashlib.sha256(b''.join(pool.map(digest, sorted(tensors)))).hexdigest()[:32]}"
