"""What people run today on the CPU. Only the work is timed, not imports or loading."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from ctypes.util import find_library
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vramplan.engine.products import best_seconds

Chat = list[dict[str, str]]

SAMPLES = 4
TOP_P = 0.95
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


def matmul_flops_per_second(dtype: str) -> float:
    """Of a large product on all of torch's threads, by the library that is best at it."""
    size = 1024
    weight = torch.randn(size, size, dtype=getattr(torch, dtype))
    library, seconds = min(best_seconds(weight, rows=size).items(), key=lambda each: each[1])
    rate = 2 * size**3 / seconds
    print(f"The {dtype} matmul rate: {rate / 1e9:.0f} GFLOP/s ({library.name})", file=sys.stderr)
    return rate


def has_bfloat16() -> bool:
    """In hardware: oneDNN also emulates it, at no gain."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def vllm_tokens_per_second(
    python: Path, model_name: str, dtype: str, chats: list[Chat], new_tokens: int, folder: Path
) -> float:
    """With the allocator and the OpenMP that vLLM asks for, and every core."""
    task, out = folder / "task.json", folder / "rate.json"
    sampling = {"n": SAMPLES, "top_p": TOP_P, "max_tokens": new_tokens}
    given = {"model": model_name, "dtype": dtype, "chats": chats, "sampling": sampling}
    task.write_text(json.dumps(given), encoding="utf-8")
    openmp = python.parents[1] / "lib" / "libiomp5.so"
    preloads = [find_library("tcmalloc_minimal"), openmp.exists() and str(openmp)]
    if not all(preloads):
        print("vLLM lacks tcmalloc or Intel's OpenMP here, which slows it.", file=sys.stderr)
    env = _VLLM_VARIABLES | {"LD_PRELOAD": ":".join(filter(None, preloads))} | dict(os.environ)
    command = [python, "-m", "benchmarks.speed_vllm", task, out]
    subprocess.run(command, env=env, cwd=Path(__file__).parents[1], stdout=sys.stderr, check=True)
    return json.loads(out.read_bytes())


def chats_of(questions: Sequence[str], system: str | None) -> list[Chat]:
    opening = [{"role": "system", "content": system}] if system else []
    return [[*opening, {"role": "user", "content": question}] for question in questions]


def plain_tokens_per_second(model_name: str, chats: list[Chat], new_tokens: int) -> float:
    """One padded batch through `generate`, counting each sequence's tokens up to its end."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    torch.manual_seed(0)
    start = time.perf_counter()
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **batch,
        do_sample=True,
        temperature=1.0,
        top_p=TOP_P,
        top_k=0,
        num_return_sequences=SAMPLES,
        max_new_tokens=new_tokens,
        pad_token_id=tokenizer.pad_token_id,
    )
    seconds = time.perf_counter() - start
    new = output[:, batch["input_ids"].shape[1] :]
    is_end = torch.isin(new, torch.tensor(model.generation_config.eos_token_id)).long()
    return int((is_end.cumsum(1) - is_end == 0).sum()) / seconds


def trl_precompute(
    model_name: str, pairs: list[dict], batch_size: int, folder: Path
) -> tuple[float, list[float]]:
    """The seconds of `DPOTrainer`'s own reference pass, and its log-probs of the chosen answers."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class TimedTrainer(DPOTrainer):
        def _precompute_ref_logps(self, *arguments, **options):
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments, **options)
            self.reference_seconds = time.perf_counter() - start
            return dataset

    config = DPOConfig(
        output_dir=str(folder),
        precompute_ref_log_probs=True,
        precompute_ref_batch_size=batch_size,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = TimedTrainer(
        model=AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32),
        args=config,
        train_dataset=Dataset.from_list(pairs),
        processing_class=AutoTokenizer.from_pretrained(model_name),
    )
    return trainer.reference_seconds, list(trainer.train_dataset["ref_chosen_logps"])
