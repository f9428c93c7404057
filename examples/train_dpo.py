"""DPO with an adapter, as people write it: everything in code, and no flags."""

from pathlib import Path

from datasets import load_dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

pairs = load_dataset("json", data_files=str(Path(__file__).with_name("pairs.jsonl")), split="train")
args = DPOConfig(
    "out/adapter",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    max_steps=4,
    bf16=False,
)
trainer = DPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=args,
    train_dataset=pairs,
    peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
