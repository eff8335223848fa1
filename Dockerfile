# The image for launch/kubernetes.py and launch/sagemaker_job.py. docs/containers.md says how to build and extend it.
# The wheels of JAX and vLLM bring their own CUDA. The base adds the forward-compatibility libraries for older drivers.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# Triton builds a Python extension when it starts, and episodes' sandboxes run under bubblewrap.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap build-essential ca-certificates libibverbs1 ibverbs-providers libseccomp2 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# LD_LIBRARY_PATH keeps the driver's folders and drops the base's CUDA runtime, which would hide that of the wheels.
ENV PATH=/opt/mtgrpo_jax/.venv/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    XDG_DATA_HOME=/opt/share \
    UV_NO_CACHE=1 \
    UV_COMPILE_BYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    LANG=C.UTF-8
WORKDIR /opt/mtgrpo_jax

# Dependencies come first, so that a change of the code does not install them again.
COPY pyproject.toml ./
RUN python3 -m venv .venv \
    && .venv/bin/python -m pip install --no-cache-dir uv \
    && uv pip install --python .venv -r pyproject.toml \
        --extra cuda13 --extra math --extra mirror --extra sagemaker --extra wandb

COPY . ./
RUN uv pip install --python .venv --no-deps --editable .
RUN mtgrpo install-vllm --gpu

CMD ["mtgrpo", "--help"]
