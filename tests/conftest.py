import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

# Set before JAX starts. Programs that tests start inherit all but the simulated devices: see `running.py`.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # tiny models spend their time compiling
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "mtgrpo-test-programs"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["WANDB_ERROR_REPORTING"] = "false"  # importing Weave would call Sentry
for name in ("WANDB_PROJECT", "WEAVE_PROJECT"):  # or every test's run would go to the developer's account
    os.environ.pop(name, None)
# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # as the command does


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("qwen3")` is the folder of a tiny random model of that architecture, built by transformers."""
    from tiny_models import build_model

    folders = {}

    def get(family):
        if family not in folders:
            folders[family] = build_model(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return get


@pytest.fixture(scope="session")
def drawers():
    """Settings for `running.TWO_TURNS` with a tiny random model that SFT has taught to call the tools.

    The folder is the export of: mtgrpo train --config benchmarks/two_turns/recipe.py --config.sft.steps=200
    --config.optim.beta2=0.9 --config.train.steps=0 --config.eval.enabled=false
    """
    return {"model.name": Path(__file__).with_name("drawers_model")}


def pytest_ignore_collect(collection_path, config):
    """The quick suite does not even import the files that hold only slow and soak tests."""
    is_quick_suite = config.option.markexpr == "not slow and not soak"
    return (is_quick_suite and collection_path.name.endswith("_slow.py")) or None
