import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.helpers import (
    assert_greedy,
    drain,
    engine_for,
    greedy_tokens,
    mixed_prompts,
    prompts,
    reference,
    tokens,
)
from tests.tiny import save_tiny_model, tiny_tokenizer
from vramplan.core.job import Job
from vramplan.core.work import Completions, PromptRequest, RowError
from vramplan.engine.generator import Generator
from vramplan.engine.loading import load_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def generator(tiny_model):
    """Makes engines without loading the model each time."""
    model, tokenizer = load_model(Job("generate", tiny_model), ["cpu"]), tiny_tokenizer()

    def make(**given):
        given = {"max_num_seqs": 8, "max_new_tokens": 12, "n": 1} | given
        return Generator(Job("generate", tiny_model, **given), model, tokenizer)

    return make


def with_generation_config(model, folder, **values):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("sequences", [4, 16])
def test_every_shared_token_is_computed_once(generator, sequences):
    header = tokens(0, 7)
    contexts = [[*header, 10 + n, *tokens(n, 100)] for n in range(3)]
    requests = prompts(*([*contexts[n % 3], 20 + n, *tokens(n, 9)] for n in range(18)))
    engine = generator(n=4, max_num_seqs=sequences, max_new_tokens=5)
    results = drain(engine, requests)
    generated = sum(sum(result.token_counts) for result in results)
    assert engine.generated_tokens == generated
    # A prompt's last token is the input of the first decode step.
    assert engine.model_tokens == 7 + 3 * 101 + 18 * 9 + generated


def test_a_context_is_stored_once_in_pools_too_small_for_two_copies(generator):
    context = tokens(0, 600)
    requests = prompts(*([*context, 10 + n, 5] for n in range(16)))
    lengths = {"shared_prefix_length": 600, "longest_prompt_length": 602}
    engine = generator(n=2, max_num_seqs=32, **lengths)
    assert engine._cache.layout.shared_tokens < 1200 > engine._cache.layout.prompt_pages * 32
    for request in requests:
        engine.submit(request)
    engine.step()
    assert engine.generated_tokens == 32


def test_a_context_outlasts_rows_that_arrive_one_by_one(generator):
    context, engine = tokens(0, 200), generator(n=4)
    for row in range(6):
        drain(engine, [PromptRequest(row, [*context, 10 + row, 5])])
    assert engine.model_tokens == 200 + 6 + engine.generated_tokens


def test_finished_sequences_make_room_for_waiting_ones(generator):
    engine = generator(max_num_seqs=4, max_new_tokens=60, stop=list("abcdefghijklmnop"))
    for request in prompts(*(tokens(n, 5) for n in range(40))):
        engine.submit(request)
    widths = []
    while engine._waiting:
        before = engine.generated_tokens
        engine.step()
        widths.append(engine.generated_tokens - before)
    assert len(widths) > 20
    assert set(widths) == {4}


@settings(max_examples=10)
@given(
    shapes=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=9),
    samples=st.sampled_from([1, 3, 20]),
    sequences=st.sampled_from([5, 24]),
    longest=st.sampled_from([8, 300]),
)
def test_results_do_not_depend_on_the_batch_or_the_pools(
    generator, shapes, samples, sequences, longest
):
    pieces = tokens(0, 2), tokens(1, 33), tokens(2, 70)
    requests = prompts(*([t for piece in shape for t in pieces[piece]] for shape in shapes))
    # With top-p this narrow, rounding is unlikely to move a draw across a boundary.
    same = {"n": samples, "top_p": 0.3, "max_new_tokens": 36, "stop": list("abcdefghijklmnopqrst")}
    sizes = {"max_num_seqs": sequences, "longest_prompt_length": longest}
    together = drain(generator(**same, **sizes, max_num_batched_tokens=50), requests[::-1])
    last = requests[-1]
    assert together[-1:] == drain(generator(**same, max_num_seqs=samples), [last])


def test_long_completions_of_uneven_length_match_transformers(generator, tiny_model):
    requests = prompts(*(tokens(0, 40) + tokens(n, 3 * n) for n in range(1, 9)))
    engine = generator(temperature=0, max_new_tokens=70, max_num_seqs=5, longest_prompt_length=20)
    results = []
    for request in requests:
        engine.submit(request)
        results += [result for _ in range(9) for result in engine.step()]
    while not engine.idle:
        results += engine.step()
    results.sort(key=lambda result: result.row)
    assert_greedy(results, requests, reference(tiny_model), tiny_tokenizer(), 70)


def test_seed_row_and_sample_each_change_the_text(generator):
    requests = prompts(tokens(0, 9), tokens(0, 9))
    texts = [
        text
        for seed in (0, 1)
        for result in drain(generator(n=3, seed=seed), requests)
        for text in result.texts
    ]
    assert len(set(texts)) == 12


def test_every_end_token_of_the_generation_config_ends_a_completion(tiny_model, tmp_path):
    requests, model = prompts(tokens(0, 9), tokens(1, 9)), reference(tiny_model)
    first, second = (greedy_tokens(model, each.token_ids, 12) for each in requests)
    folder = with_generation_config(tiny_model, tmp_path, eos_token_id=[first[2], second[4]])
    results = drain(engine_for("generate", folder, temperature=0), requests)
    assert [result.token_counts for result in results] == [[3], [5]]
    assert [result.finish_reasons for result in results] == [["stop"], ["stop"]]
    assert results[0].texts == [tiny_tokenizer().decode(first[:2])]


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_checkpoints_sampling_defaults_are_ignored(generator, tiny_model, tmp_path, is_packed):
    hidden = {"do_sample": True, "top_k": 2, "repetition_penalty": 3.0, "min_new_tokens": 9}
    engine = engine_for("generate", with_generation_config(tiny_model, tmp_path, **hidden), n=2)
    if not is_packed:
        engine._model.packed_tokens = 0
    assert drain(engine, mixed_prompts()) == drain(generator(n=2), mixed_prompts())


def test_a_stop_string_cuts_the_text_and_ends_the_work(generator):
    request = prompts(tokens(0, 9))
    (whole,) = drain(generator(max_new_tokens=80), request)[0].texts
    stop = next(whole[n : n + 2] for n in range(5, 70) if whole[n : n + 2].isascii())
    engine = generator(max_new_tokens=80, stop=["never seen", stop])
    (result,) = drain(engine, request)
    assert (result.texts, result.finish_reasons) == ([whole.partition(stop)[0]], ["stop"])
    assert engine.generated_tokens == result.token_counts[0] < 80


def test_a_bad_row_gets_an_error_and_the_rest_finish(generator):
    results = drain(generator(), prompts([], [5, 999], tokens(0, 2048), [5, 6]))
    assert [type(result) for result in results] == [RowError, RowError, RowError, Completions]
    assert "2048 tokens" in results[2].message


def test_a_completion_ends_where_the_models_positions_do(tmp_path):
    save_tiny_model(tmp_path, "gpt2", max_position_embeddings=16)
    (result,) = drain(engine_for("generate", tmp_path, temperature=0), prompts(tokens(0, 13)))
    assert (result.token_counts, result.finish_reasons) == ([3], ["length"])


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_an_error_not_text(tiny_model, temperature):
    engine = engine_for("generate", tiny_model, temperature=temperature)
    with torch.no_grad():
        engine._model.module.lm_head.weight[7] = np.nan
    (result,) = drain(engine, prompts([5, 6]))
    assert "not finite" in result.message


def test_bfloat16_follows_fp32_for_the_first_token(generator, tiny_model):
    half = engine_for("generate", tiny_model, dtype="bf16", temperature=0, max_new_tokens=1)
    full = generator(temperature=0, max_new_tokens=1)
    pairs = zip(drain(half, mixed_prompts()), drain(full, mixed_prompts()), strict=True)
    assert sum(a == b for a, b in pairs) >= 5


def test_the_real_model_writes_what_transformers_does(real_model):
    engine = engine_for("generate", real_model, temperature=0, max_new_tokens=8, max_num_seqs=2)
    tokenizer = engine._stops._tokenizer
    chats = ([{"role": "user", "content": text}] for text in ("Name a colour.", "What is 2+2?"))
    options = {"add_generation_prompt": True, "return_dict": False}
    requests = prompts(*(tokenizer.apply_chat_template(chat, **options) for chat in chats))
    assert_greedy(drain(engine, requests), requests, engine._model.plain(), tokenizer, 8)
