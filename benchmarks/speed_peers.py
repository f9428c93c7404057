"""What people run today, in fp32 on the CPU. Only the work is timed, not imports or loading."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLES = 4
TOP_P = 0.95


def matmul_flops_per_second() -> float:
    """The best of several large fp32 products, on all of torch's threads."""
    size = 2048
    matrix, result = torch.randn(size, size), torch.empty(size, size)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def plain_tokens_per_second(
    model_name: str, questions: Sequence[str], system: str | None, new_tokens: int
) -> float:
    """One padded batch through `generate`, counting each sequence's tokens up to its end."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    opening = [{"role": "system", "content": system}] if system else []
    chats = [[*opening, {"role": "user", "content": question}] for question in questions]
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
