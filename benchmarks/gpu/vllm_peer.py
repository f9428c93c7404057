"""vLLM's rate on the rows that `speed` times, with its CUDA graphs and prefix cache on."""

import time
from collections.abc import Iterator

from vllm import LLM, SamplingParams

from benchmarks.gpu.scale import Bench
from benchmarks.gpu.speed import TOP_P
from benchmarks.harness import Result


def measure(bench: Bench) -> Iterator[Result]:
    scale = bench.scale
    prompts = [{"prompt_token_ids": prompt.token_ids} for prompt in bench.prompts(scale.rows)]
    server = LLM(
        str(bench.model),
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.8,
        max_model_len=1024,
        max_num_seqs=scale.sequences[-1],
    )
    sampling = SamplingParams(
        n=scale.samples, top_p=TOP_P, max_tokens=scale.new_tokens, detokenize=False
    )
    server.generate(prompts[:1], sampling, use_tqdm=False)
    server.reset_prefix_cache()
    started = time.perf_counter()
    rows = server.generate(prompts, sampling, use_tqdm=False)
    tokens = sum(len(sample.token_ids) for row in rows for sample in row.outputs)
    yield Result("generate, vLLM", (tokens / (time.perf_counter() - started),), "tokens/s")
