"""The peer: transformers as people call it, in padded batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from vramplan.core.work import PairRequest, PromptRequest


def load(folder: Path, device: str, dtype: torch.dtype) -> Any:
    # SDPA, the default, leaves soft-capping out.
    is_capped = getattr(AutoConfig.from_pretrained(folder), "attn_logit_softcapping", None)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device, attn_implementation="eager" if is_capped else "sdpa"
    ).eval()


def generate(model: Any, prompts: Sequence[PromptRequest], **options: Any) -> list[list[int]]:
    input_ids = _padded([prompt.token_ids for prompt in prompts], "left").to(model.device)
    output = model.generate(input_ids, attention_mask=(input_ids != 0).long(), **options)
    return output[:, input_ids.shape[1] :].tolist()


@torch.inference_mode()
def pair_logps(model: Any, pairs: Sequence[PairRequest]) -> list[float]:
    """Chosen, rejected, chosen..., from the full logits of one padded batch."""
    rows = [(p.prompt_ids, answer) for p in pairs for answer in (p.chosen_ids, p.rejected_ids)]
    input_ids = _padded([prompt + answer for prompt, answer in rows], "right").to(model.device)
    is_answer = _padded([[0] * len(prompt) + [1] * len(answer) for prompt, answer in rows], "right")
    logits = model(input_ids, attention_mask=(input_ids != 0).long(), use_cache=False).logits
    logps = torch.stack(
        [
            row[:-1].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            for row, tokens in zip(logits, input_ids, strict=True)
        ]
    )
    return (logps.cpu() * is_answer[:, 1:]).sum(1).tolist()


def _padded(rows: list[list[int]], side: str) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
