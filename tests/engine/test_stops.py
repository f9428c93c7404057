import numpy as np
import pytest
from transformers import AutoTokenizer, LlamaConfig

from tests.tiny import tiny_tokenizer
from vramplan.engine.stops import Stops


def stop_at(tokenizer, text, *strings):
    """The completion that a model which wants to write `text` would end with."""
    stops = Stops([LlamaConfig()], len(tokenizer), tokenizer, strings)
    ids = np.array([tokenizer.encode(text, add_special_tokens=False)])
    row = np.array([0])
    ends = (n for n in range(1, ids.size) if stops.have_ended(ids, row, np.array([n]))[0])
    return stops.completion(ids[0, : next(ends, ids.size)])


@pytest.mark.parametrize(
    ("text", "strings", "kept", "tokens"),
    [
        ("one\n\ntwo", ["\n\n"], "one", 5),
        ("ab→cd", ["→"], "ab", 5),
        ("abcdef", ["cd", "bcd"], "a", 4),
        ("ab<|im_start|>cd", ["<|im_start|>"], "ab", 3),
        ("ab<|im_end|>cd", [], "ab", 3),
    ],
)
def test_it_stops_at_the_token_that_completes_the_string(text, strings, kept, tokens):
    completion = stop_at(tiny_tokenizer(), text, *strings)
    assert (completion.text, completion.tokens, completion.reason) == (kept, tokens, "stop")


def test_without_a_stop_the_reason_is_length():
    completion = stop_at(tiny_tokenizer(), "abc", "", "cb")
    assert (completion.text, completion.reason) == ("abc", "length")


def test_a_string_may_end_inside_a_token(real_model):
    completion = stop_at(AutoTokenizer.from_pretrained(real_model), "It is cold today", "s co")
    assert (completion.text, completion.tokens) == ("It i", 3)
