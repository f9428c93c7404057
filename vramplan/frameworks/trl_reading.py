"""Reading a TRL YAML."""

COMMANDS = {"dpo": "dpo", "rm": "reward", "sft": "sft", "grpo": "grpo"}
read = None
