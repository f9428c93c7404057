PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test quick lint bench

demo: $(VENV)/.installed
	$(BIN)/vramplan suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --set lora_rank=64
	$(BIN)/vramplan run generate examples/questions.txt --model $(SMALL_MODEL) \
		--system-file examples/context.txt --max-new-tokens 48 --out out/demo/answers.jsonl --overwrite
	@head -n 1 out/demo/answers.jsonl
	$(BIN)/vramplan run precompute examples/pairs.jsonl --model $(SMALL_MODEL) \
		--out out/demo/reference --overwrite

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist loadfile

quick: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not network"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
