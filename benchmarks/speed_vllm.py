"""vLLM's rate on the CPU. It needs only vLLM, so that another environment's Python can run it.

`python -m benchmarks.speed_vllm TASK.json RATE.json`
"""

import json
import sys
import time
from pathlib import Path


def tokens_per_second(model: str, dtype: str, chats: list, sampling: dict) -> float:
    """Of generation alone, after a warm-up whose prompt is then forgotten."""
    from vllm import LLM, SamplingParams

    sequences = len(chats) * sampling["n"]
    server = LLM(model, dtype=dtype, enforce_eager=True, max_model_len=2048, max_num_seqs=sequences)
    server.generate("Hello", SamplingParams(**sampling | {"max_tokens": 2}), use_tqdm=False)
    server.reset_prefix_cache()
    start = time.perf_counter()
    rows = server.chat(chats, SamplingParams(**sampling), use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(sample.token_ids) for row in rows for sample in row.outputs) / seconds


if __name__ == "__main__":
    task, out = map(Path, sys.argv[1:])
    rate = tokens_per_second(**json.loads(task.read_bytes()))
    out.write_text(json.dumps(rate), encoding="utf-8")
