"""Loading a model's tokenizer, once for each process."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vramplan.core import InputError, Job

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_WAY_OUT = "To plan without one, leave out --data and give the lengths with --set."


@dataclass(frozen=True, slots=True)
class TokenizerSource:
    """Where a tokenizer comes from. Unlike the tokenizer, it is cheap to send to a process."""

    model: str
    trust_remote_code: bool
    modified: tuple[tuple[str, int], ...]
    """A folder's files and their times, so that an edited template is never served from memory."""

    @classmethod
    def of(cls, job: Job) -> TokenizerSource:
        model = model_name(job.model)
        files = filter(Path.is_file, sorted(Path(model).glob("*")))
        modified = tuple((file.name, file.stat().st_mtime_ns) for file in files)
        return cls(model, job.settings.trust_remote_code, modified)


def model_name(model: str) -> str:
    """A hub id as it is, a folder as it is called from anywhere."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else model


@functools.lru_cache(maxsize=2)
def load_tokenizer(source: TokenizerSource) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.model, trust_remote_code=source.trust_remote_code
        )
    except Exception as error:  # Each kind of tokenizer and of hub failure has its own.
        raise InputError(_refusal(source.model, error)) from error
    # From a folder with only config.json, transformers builds a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(f"{source.model} has no tokenizer files. {_WAY_OUT}")
    return tokenizer


def _refusal(model: str, error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return f"The tokenizer of {model} is code that comes with it. Add --trust-remote-code."
    if "gated" in text:
        return (
            f"The model {model} is gated. Accept its terms at https://huggingface.co/{model}, "
            f"then log in with `hf auth login` or set HF_TOKEN. {_WAY_OUT}"
        )
    check = "its tokenizer files" if Path(model).is_dir() else "the name, the network and HF_TOKEN"
    return f"The tokenizer of {model} cannot be loaded ({text:.200}). Check {check}. {_WAY_OUT}"
