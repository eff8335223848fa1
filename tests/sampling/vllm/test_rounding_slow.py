"""Real vLLM in bfloat16, with a tied head and biases: what it keeps of a small adapter, and its float32 head."""

import asyncio
import json

import numpy as np
import pytest
from tiny_models import VOCAB, make_learner, perturb

from mtgrpo_jax import Episode, Task, Turn
from mtgrpo_jax.errors import RunStopped
from mtgrpo_jax.model.files.export import write_adapter
from mtgrpo_jax.sampling.vllm.client import Client

pytestmark = pytest.mark.slow

LORA = {"model.lora_rank": 8}
SEQUENCES = np.random.default_rng(0).integers(VOCAB, size=(256, 64)).tolist()


def start(start_servers, *arguments, **overrides):
    """The head stays tied, as on a GPU."""
    overrides = json.dumps({"tie_word_embeddings": True} | overrides)
    return start_servers(["qwen2"], {"vllm.args": ["--dtype=bfloat16", f"--hf-overrides={overrides}", *arguments]})[
        "qwen2"
    ]


async def share_kept(client, model_folder, scratch):
    """The slope of a small adapter's effect on the server against its effect in float32. It is loaded as `small`."""
    learner = make_learner(model_folder, LORA)
    episodes = [Episode(Task("", []), 0, n, token_ids=ids, turns=[Turn(1, 64)]) for n, ids in enumerate(SEQUENCES)]
    before = learner.logprobs(episodes, 1.0)
    exact = perturb(learner, 2e-4).logprobs(episodes, 1.0) - before
    write_adapter(scratch, learner.spec, learner.weights, base_name="policy")
    await client.load_adapter("small", scratch)
    base, adapted = [
        np.array(await asyncio.gather(*(client.prompt_logprobs(model, ids) for ids in SEQUENCES)))[:, 1:].ravel()
        for model in ("policy", "small")
    ]
    return (adapted - base) @ exact / (exact @ exact)


async def has_bfloat16_logits(client, model):
    """The largest logits are above 1, where bfloat16 has only multiples of 1/128. Then so are their differences."""
    logprobs = [await client.next_logprobs(model, [1, 2, 3], list(range(at, at + 16))) for at in range(0, VOCAB, 16)]
    steps = 128 * np.diff(np.sort(np.ravel(logprobs))[-12:])
    return np.allclose(steps, np.round(steps), atol=0.01)


def test_a_runs_server_keeps_a_small_adapter_and_has_a_float32_head(rig, start_servers, models, tmp_path):
    client = Client(start(start_servers), 120)
    assert asyncio.run(share_kept(client, models["qwen2"], tmp_path)) == pytest.approx(1, abs=0.1)
    assert not any(asyncio.run(has_bfloat16_logits(client, model)) for model in ("policy", "small"))
    for route in (LORA, {"model.lora_rank": 0}):
        served = rig("qwen2", route | {"vllm.urls": client.url, "model.dtype": "bfloat16"})
        assert served.sync(0)["sync/gap"] < 0.03
        served.engine.close()


def test_a_stock_server_does_neither_and_is_refused(rig, start_servers, models, tmp_path):
    client = Client(start(start_servers, "--worker-extension-cls=", head_dtype="model"), 120)
    assert asyncio.run(share_kept(client, models["qwen2"], tmp_path)) < 0.6
    assert asyncio.run(has_bfloat16_logits(client, "policy"))
    with pytest.raises(RunStopped, match=r"Start it with --worker-extension-cls=mtgrpo_adapters\.Adapters"):
        rig("qwen2", LORA | {"vllm.urls": client.url}).sync(0)
