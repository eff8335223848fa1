"""`mtgrpo` on a CPU, along the route that a GPU without Triton kernels takes: its products, and decoding in bursts.

python -m benchmarks.gpu_forms train --config ... --config.model.dtype=bfloat16
"""

import sys
from unittest import mock

from mtgrpo_jax.cli import main
from mtgrpo_jax.model.sharding import Layout

NO_KERNELS = ["--config.model.kernels=false", "--config.model.attention=blockwise"]

if __name__ == "__main__":
    with mock.patch.object(Layout, "on_gpu", True):
        sys.exit(main([*sys.argv[1:], *NO_KERNELS]))
