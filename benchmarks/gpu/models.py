"""Model folders with the catalog's shapes and random weights."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.gpu.scale import Bench
from benchmarks.harness import Result
from vramplan.core.paths import DATA_DIR

# At transformers' usual 0.02, attention is nearly uniform and a wrong mask would go unnoticed.
PROJECTION_GAIN = 1.5
# Random logits are so flat that most draws sort the whole vocabulary, as a trained model's seldom
# do. Parity keeps them, since its tolerance is for log-probs of the usual size.
LOGIT_GAIN = 6
SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def measure(bench: Bench) -> Iterator[Result]:
    """Makes what the other steps load; it has no result of its own."""
    _save(bench.scale.model, bench.scale.layers, bench.model, bench.device, LOGIT_GAIN)
    # For some architectures (Qwen2) transformers puts a tokenizer of its own in place of ours.
    if AutoTokenizer.from_pretrained(bench.model).encode("t5 t2900") != [5, 2900]:
        raise RuntimeError("the tokenizer was replaced, so rows would not have their lengths")
    for name, folder in bench.parity_models.items():
        _save(name, bench.scale.parity_layers, folder, bench.device)
    yield from ()


def _save(name: str, layers: int | None, folder: Path, device: str, logit_gain: float = 1) -> None:
    fields = json.loads((DATA_DIR / "architectures.json").read_bytes())[name]
    fields = {key: fields[key] for key in fields.keys() - {"parameters", "also", "source"}}
    fields |= {
        "num_hidden_layers": layers or fields["num_hidden_layers"],
        "initializer_range": PROJECTION_GAIN / fields["hidden_size"] ** 0.5,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if fields.get("sliding_window"):
        fields["sliding_window"] = 256  # shorter than a prompt, so that it matters
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype="bfloat16")
    model.get_decoder().norm.weight.detach().mul_(logit_gain)
    model.save_pretrained(folder)
    _tokenizer(fields["vocab_size"]).save_pretrained(folder)


def _tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Token N is the word `tN`, so text and ids convert without loss."""
    words = [*SPECIAL_TOKENS, *(f"t{n}" for n in range(len(SPECIAL_TOKENS), vocab_size))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
