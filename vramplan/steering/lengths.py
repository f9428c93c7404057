"""The token lengths of a trainer's dataset, from a fair sample and from its largest rows."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

SAMPLE_ROWS = 500
LARGEST_ROWS = 100
MOST_ROWS_READ = 5000
"""Of a dataset that is not Arrow's, whose rows may be costly to make."""

Measure = Callable[[Any], "list[int]"]


def survey(dataset: Any, measure: Measure) -> dict[str, Any]:
    """A sample's `tokens`, the `longest` seen, and whether no row can be longer (`is_whole`)."""
    if is_arrow(dataset):
        largest = largest_rows(dataset)
        sample, is_whole = sample_rows(len(dataset), SAMPLE_ROWS), True
    elif is_stream(dataset):
        # Only the streams of `datasets` are sure to begin again.
        rows = itertools.islice(dataset, SAMPLE_ROWS) if hasattr(dataset, "column_names") else []
        dataset = list(rows)
        largest, sample, is_whole = [], list(range(len(dataset))), False
    else:
        largest, sample = [], sample_rows(len(dataset), MOST_ROWS_READ)
        is_whole = len(sample) == len(dataset)
    tokens = [count for index in sample for count in measure(dataset[index])]
    others = [count for index in {*largest} - {*sample} for count in measure(dataset[index])]
    return {"tokens": tokens, "longest": max(tokens + others), "is_whole": is_whole}


def is_arrow(dataset: Any) -> bool:
    return hasattr(dataset, "select") and hasattr(dataset, "with_format")


def is_stream(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def sample_rows(count: int, most: int) -> list[int]:
    return sorted(random.Random(0).sample(range(count), min(count, most)))


def largest_rows(dataset: Any) -> list[int]:
    tables = dataset.with_format("arrow").iter(10_000)
    sizes: Any = (sum(_sizes(each.combine_chunks()) for each in table.columns) for table in tables)
    numbered = zip(itertools.chain.from_iterable(sizes), itertools.count(), strict=False)
    return [index for _, index in heapq.nlargest(LARGEST_ROWS, numbered)]


def _sizes(array: Any) -> Any:
    """For each value, its bytes of text and its count of numbers."""
    import numpy as np
    from pyarrow import compute, types

    kind = array.type
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if types.is_list(kind) or types.is_large_list(kind):
        counts = compute.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if types.is_primitive(kind.value_type):
            return counts
        totals = np.concatenate([[0], np.cumsum(_sizes(array.flatten()))])
        return np.diff(totals[np.concatenate([[0], np.cumsum(counts)])])
    return np.ones(len(array), np.int64)


def row_tokens(
    row: Mapping[str, Any],
    tokenizer: Callable[[], Any],
    text_field: str,
    only_prompt: bool,
) -> list[int]:
    """The length of each sequence of a row in one of TRL's formats, to within a token or two."""
    if tokenised := [row[name] for name in ("chosen_ids", "rejected_ids") if name in row]:
        return [len(row.get("prompt_ids", ())) + len(ids) for ids in tokenised]
    if "input_ids" in row:
        return [len(row["input_ids"])]
    prompt = row.get("prompt")
    if only_prompt:
        texts = [row["prompt"]]
    elif "chosen" in row:
        texts = [_joined(prompt, row["chosen"]), _joined(prompt, row["rejected"])]
    elif "completion" in row:
        texts = [_joined(prompt, row["completion"])]
    else:
        texts = [row.get("messages") or row[text_field]]
    return [_count(tokenizer(), text, row, only_prompt) for text in texts]


def _joined(prompt: Any, answer: Any) -> Any:
    """Beside answers that are whole conversations, a prompt in plain text is only a label."""
    return prompt + answer if isinstance(prompt, type(answer)) else answer


def _count(tokenizer: Any, text: str | Sequence[Any], row: Mapping[str, Any], asks: bool) -> int:
    if isinstance(text, str):
        return len(tokenizer(text, verbose=False)["input_ids"]) + (not asks)  # The end token.
    rendered = tokenizer.apply_chat_template(
        text,
        tools=row.get("tools"),
        tokenize=False,
        add_generation_prompt=asks,
        **row.get("chat_template_kwargs") or {},
    )
    return len(tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"])
