"""Compiles a burst of decoding for an H100, with no GPU, and prints what it launches.

PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu .venv/bin/python tests/decode_compile.py
"""

import json
import re
import tempfile
from pathlib import Path

from benchmarks import gpu_cases
from benchmarks.estimate.programs import Programs, gpus
from mtgrpo_jax.config import resolve
from mtgrpo_jax.model.architecture import Architecture


def layer_thunks(sequence):
    """What the host issues in each turn of the last loop, which is that over the layers."""
    first, *rest = sequence.rpartition("body:\n")[2].splitlines()
    indent = len(first) - len(first.lstrip())
    return re.findall(rf"^ {{{indent}}}\d+: (k\w+)", "\n".join([first, *rest]).partition("\n\n")[0], re.MULTILINE)


if __name__ == "__main__":
    programs = Programs(resolve(), Architecture.from_hf(gpu_cases.QWEN3_0_6B), gpus("h100", 1))
    with tempfile.TemporaryDirectory() as folder:
        text = programs.sampler(16384, 64, top_p=0.9)[2].compile({"xla_dump_to": folder}).as_text()
        (thunks,) = Path(folder).glob("*decode*thunk_sequence_after*")
        report = {"layer_thunks": layer_thunks(thunks.read_text())}
    scatters = [line for line in text.splitlines() if " scatter(" in line]
    report |= {"sorts": text.count(" sort("), "unique_scatters": ["unique_indices=true" in line for line in scatters]}
    print(json.dumps(report))
