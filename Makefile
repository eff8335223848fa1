VENV := .venv
# The extra for this machine's GPUs: cuda13 needs driver 580 and compute capability 7.5. The wheels of CUDA 12 and 13
# overwrite each other, so an environment that has one of them keeps it. PyTorch from PyPI brings 13's.
HAS_CUDA_12 = $(wildcard $(VENV)/lib/*/site-packages/jax_cuda12_plugin)
HAS_CUDA_13 = $(wildcard $(VENV)/lib/*/site-packages/nvidia_cudnn_cu13-*)
CUDA := $(if $(HAS_CUDA_12),cuda,$(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { found = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } END { if (found) print old ? "cuda" : "cuda13" }'))
# The tests' PyTorch may bring CUDA 13's wheels. So beside CUDA 12 they get an environment of their own, for the CPU.
ifeq ($(CUDA),cuda)
ifneq ($(filter test test-slow soak lint estimate bench bench-long bench-host,$(MAKECMDGOALS)),)
VENV := .venv-tests
CUDA :=
endif
endif
BIN := $(VENV)/bin
# The kernels need Python 3.12, so a new environment is made from the first of these that is so recent, unless PYTHON
# names another. Each is tried, since a pyenv shim exists even for a version that is not selected.
PYTHONS = python3 python3.12 python3.13 python3.14 $(sort $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.*/bin/python3))
RECENT_PYTHON = $(shell for python in $(PYTHONS); do \
	$$python -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
# Byte-compiling once makes every later start seconds shorter.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python $(addprefix --find-links ,$(PIP_FIND_LINKS))
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: quickstart test test-slow soak lint estimate gpu-check bench-gpu vllm bubblewrap chromium seaweedfs bench bench-long bench-host

quickstart: $(BIN)/mtgrpo
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m mtgrpo_jax.train --config quickstart $(ARGS)

test: $(VENV)/installed-for-tests bubblewrap
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/installed-for-tests .venv-gpu/installed .venv-openenv/installed vllm bubblewrap chromium seaweedfs
	tests/tools/install_servers.sh
	$(PYTEST) -m slow $(ARGS)

# The launchers' drills need root, and Debian's openssh-server, slurm-wlm, munge and iproute2.
soak: $(VENV)/installed-for-tests vllm seaweedfs
	$(BIN)/pytest -m soak -s $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It needs no GPU, only XLA's compiler for one. How well that optimises its own kernels changes no count.
estimate: .venv-gpu/installed $(VENV)/installed-for-tests
	PYTHONPATH=.:.venv-gpu JAX_PLATFORMS=cpu XLA_FLAGS="--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations" \
		$(BIN)/python -m benchmarks.estimate $(ARGS)

# These two build no environment: they run with whichever Python has JAX for the GPU.
GPU_PYTHON = $(firstword $(wildcard $(BIN)/python) $(PYTHON) python3)
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu_speed $(ARGS)

# These want an idle machine.
bench-host: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.host $(ARGS)

bench: $(VENV)/installed-for-tests .venv-trl/installed
	$(BIN)/python -m benchmarks.versus.step --trl-python .venv-trl/bin/python $(ARGS)

bench-long: $(VENV)/installed-for-tests .venv-trl/installed
	$(BIN)/python -m benchmarks.versus.step --long --trl-python .venv-trl/bin/python $(ARGS)

vllm: $(VENV)/installed
	$(BIN)/python -m mtgrpo_jax.cli install-vllm

# The Python tool's sandbox, whose limits the tests try.
bubblewrap:
	@command -v bwrap >/dev/null || { [ $$(id -u) = 0 ] && apt-get update -qq && apt-get install -y -qq bubblewrap libseccomp2; } \
		|| { echo "The tests need bubblewrap: sudo apt-get install bubblewrap libseccomp2" >&2; exit 1; }

# The report's tests open it in a browser.
chromium:
	@command -v chromium >/dev/null || { [ $$(id -u) = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| { echo "The slow tests need Chromium: sudo apt-get install chromium" >&2; exit 1; }

# A real S3 server, for the mirror's tests.
seaweedfs:
	@[ -x .venv-seaweedfs/bin/weed ] || micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-seaweedfs" -c conda-forge seaweedfs \
		|| { echo "The slow tests need micromamba, to install SeaweedFS from conda-forge." >&2; exit 1; }

$(BIN)/uv:
	$(or $(PYTHON),$(RECENT_PYTHON),python3) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# What the package needs.
$(VENV)/installed: $(VENV)/installed-with-$(or $(CUDA),cpu)
	touch $@

# A stamp for each extra, so that an environment that was made on a login node gains CUDA on a node with GPUs.
$(VENV)/installed-with-$(or $(CUDA),cpu): pyproject.toml | $(BIN)/uv
	@[ -z "$(and $(filter cuda,$(CUDA)),$(HAS_CUDA_13))" ] || { echo "$(VENV) has CUDA 13's wheels, and needs 12's here. Remove it." >&2; exit 1; }
	$(INSTALL) -r pyproject.toml $(addprefix --extra ,$(CUDA))
	touch $@

# The command, which runs the checkout's code.
$(BIN)/mtgrpo: $(VENV)/installed
	$(INSTALL) --no-deps --editable .
	touch $@

# The tests need PyTorch on the CPU only. That build is taken if it is on offer: the usual one is several GB.
$(VENV)/installed-for-tests: $(BIN)/mtgrpo
	@[ -z "$(HAS_CUDA_12)$(filter cuda,$(CUDA))" ] || { echo "$(VENV) is for CUDA 12, which PyTorch would overwrite. Use make test." >&2; exit 1; }
	$(INSTALL) 'torch==2.13.0+cpu' 2>/dev/null || true
	$(INSTALL) -r pyproject.toml --extra test
	touch $@

# XLA's GPU compiler, for tests only. It has a folder of its own, since JAX warns if it finds it without a GPU.
.venv-gpu/installed: $(VENV)/installed
	$(INSTALL) --target .venv-gpu nvidia-cuda-nvcc-cu12 nvidia-cudnn-cu12 \
		jax-cuda12-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
	touch $@

# A real OpenEnv server, for tests only. It has an environment of its own, since it needs an older version of mcp.
.venv-openenv/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-openenv
	$(BIN)/uv pip install --quiet --python .venv-openenv $(addprefix --find-links ,$(PIP_FIND_LINKS)) openenv==0.10.0
	env -u PYTHONDONTWRITEBYTECODE .venv-openenv/bin/python -c 'import openenv.core.env_server, uvicorn'
	touch $@

# The newest TRL, with the versions that it chooses. Remove the folder to move on to a later release.
# Importing it byte-compiles just the modules that it loads.
INSTALL_FOR_TRL := $(BIN)/uv pip install --quiet --python .venv-trl $(addprefix --find-links ,$(PIP_FIND_LINKS))
.venv-trl/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-trl
	$(INSTALL_FOR_TRL) 'torch==2.13.0+cpu' 2>/dev/null || true
	$(INSTALL_FOR_TRL) trl peft psutil
	env -u PYTHONDONTWRITEBYTECODE .venv-trl/bin/python -c 'from trl import GRPOTrainer'
	touch $@
