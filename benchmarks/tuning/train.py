"""SFT with an adapter: train.py MODEL PAIRS OUTPUT BATCH [MICRO_BATCH CHECKPOINTING].

With the last two it is a cell of the grid, and prints the seconds of its second and third step.
"""

import sys
import time

from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

model, pairs, output, batch, *cell = sys.argv[1:]
micro_batch = int(cell[0]) if cell else 1
step_ends = []


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        step_ends.append(time.perf_counter())


rows = load_dataset("json", data_files=pairs, split="train").select_columns(["prompt", "chosen"])
args = SFTConfig(
    output,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=int(batch) // micro_batch,
    gradient_checkpointing=cell[1:] != ["False"],
    num_train_epochs=10,
    max_steps=3 if cell else -1,
    save_strategy="no",
    use_cpu=True,
    bf16=False,
)
data = rows.rename_column("chosen", "completion")
SFTTrainer(model, args, train_dataset=data, peft_config=LoraConfig(), callbacks=[Clock()]).train()
print(step_ends[-1] - step_ends[0])
