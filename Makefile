PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := out/demo
QUESTIONS := examples/questions.txt --system-file examples/context.txt --max-new-tokens 64
JUDGE := --model $(SMALL_MODEL) --judge examples/rubric.txt

.PHONY: demo test quick lint bench

demo: $(VENV)/.installed
	$(BIN)/vramplan suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --set lora_rank=64
	rm -rf $(DEMO)
	$(BIN)/vramplan run generate $(QUESTIONS) --model $(SMALL_MODEL) --out $(DEMO)/before.jsonl
	$(BIN)/vramplan run score $(DEMO)/before.jsonl $(JUDGE) --out $(DEMO)/before.scored.jsonl
	$(BIN)/vramplan pairs $(DEMO)/before.scored.jsonl --out $(DEMO)/pairs.jsonl
	$(BIN)/vramplan run precompute $(DEMO)/pairs.jsonl --model $(SMALL_MODEL) --out $(DEMO)/reference
	$(BIN)/vramplan train-dpo $(DEMO)/reference --config examples/dpo.yaml --output_dir $(DEMO)/adapter
	$(BIN)/vramplan run generate $(QUESTIONS) --model $(DEMO)/adapter --out $(DEMO)/after.jsonl
	$(BIN)/vramplan run score $(DEMO)/after.jsonl $(JUDGE) --out $(DEMO)/after.scored.jsonl
	$(BIN)/vramplan compare $(DEMO)/before.scored.jsonl $(DEMO)/after.scored.jsonl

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
