"""A user's own TRL script, which takes no flags of TRL's: python script.py MODEL KIND [HABIT...].

Each process that trains to the end writes what it really had to ./trained-RANK.json.
"""

import json
import shutil
import sys
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model, kind, *habits = sys.argv[1:]
assert not any(each.startswith("-") for each in habits), habits
with Path("launches").open("a") as launches:
    print(kind, file=launches)
print("Sample: Why do I get CUDA out of memory. Tried to allocate 2.00 GiB?")
if "clears" in habits:
    shutil.rmtree("adapter")

shared = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 2}
shared |= {"output_dir": "adapter", "use_cpu": True, "bf16": False, "save_steps": 1}
rows = [{"prompt": "Why?", "chosen": " So." * (1 + n % 9), "rejected": " No."} for n in range(64)]
data, options = Dataset.from_list(rows), {"peft_config": LoraConfig(r=4)}
if kind == "dpo":
    args = trl.DPOConfig(
        **shared, precompute_ref_log_probs="precomputes" in habits, eval_strategy="steps"
    )
    trainer = trl.DPOTrainer(model, args=args, train_dataset=data, eval_dataset=data, **options)
elif kind == "grpo":
    args = trl.GRPOConfig(**shared, num_generations=4, max_completion_length=8)
    trainer = trl.GRPOTrainer(
        model, lambda completions, **_: list(map(len, completions)), args, data, **options
    )
else:
    tokens = [{"input_ids": [5] * 40, "labels": [5] * 40}] * 64
    loaded = AutoModelForCausalLM.from_pretrained(model)
    trainer = Trainer(loaded, TrainingArguments(**shared), train_dataset=tokens)
if "overrules" in habits:
    trainer.args.gradient_accumulation_steps = 3
try:
    trainer.train()
finally:
    trainer.save_model("adapter")
had = {
    "micro_batch": trainer.get_train_dataloader().total_batch_size // trainer.args.world_size,
    "accumulation": trainer.args.gradient_accumulation_steps,
    "checkpoints": trainer.model.is_gradient_checkpointing,
    "epoch": trainer.state.epoch,
}
Path(f"trained-{trainer.args.process_index}.json").write_text(json.dumps(had))
trainer.accelerator.wait_for_everyone()
trainer.accelerator.state.destroy_process_group()
