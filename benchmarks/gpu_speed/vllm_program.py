"""Runs in vLLM's own environment, so it imports nothing of ours. Its argument is the folder that `vllm_side` made."""

import json
import sys
import time
from pathlib import Path

import vllm


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_bytes())
    model = vllm.LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, **job["options"])

    def extend(rows: list[list[int]], tokens: int) -> float:
        # With the log-prob of each sampled token, which training needs.
        sampling = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0)
        start = time.perf_counter()
        replies = model.generate([{"prompt_token_ids": list(ids)} for ids in rows], sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        for ids, reply in zip(rows, replies, strict=True):
            assert len(reply.outputs[0].token_ids) == tokens
            ids += reply.outputs[0].token_ids
        return seconds

    times = [[[extend(rows, n) for n in (1, 1, job["tokens"])] for rows in rounds] for rounds in job["rounds"]]
    (folder / "times.json").write_text(json.dumps({"version": vllm.__version__, "times": times}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
