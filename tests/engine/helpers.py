"""Driving an engine, and transformers' own answers to compare it with."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.tiny import tiny_tokenizer
from vramplan.core.job import Job
from vramplan.core.work import PairRequest, PromptRequest
from vramplan.engine import load_engine

END = 2


def engine_for(kind, model, **settings):
    small = {"max_num_seqs": 8, "max_new_tokens": 12, "n": 1} if kind == "generate" else {}
    return load_engine(Job(kind, model, **small | settings), ["cpu"])


def drain(engine, requests):
    """Feeds the engine as a worker does, and returns the results by row."""
    waiting, results = list(requests), []
    while waiting or not engine.idle:
        for _ in range(min(engine.wants(), len(waiting))):
            engine.submit(waiting.pop(0))
        results += engine.step()
    assert sorted(result.row for result in results) == sorted(each.row for each in requests)
    return sorted(results, key=lambda result: result.row)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


def prompts(*token_lists):
    return [PromptRequest(row, ids) for row, ids in enumerate(token_lists)]


def mixed_prompts():
    """Two contexts under one header, a duplicate, a prefix of another prompt, and one token."""
    header = tokens(0, 5)
    first, second = header + tokens(1, 70), header + tokens(2, 40)
    questions = [first + tokens(3, 9), second + tokens(4, 35), first + tokens(5, 3)]
    return prompts(*questions, questions[0], first, tokens(6, 1))


def mixed_pairs():
    context = tokens(0, 60)
    question, opening = context + tokens(1, 9), tokens(2, 4)
    parts = [
        (question, opening + tokens(3, 30), opening + tokens(4, 7)),
        (context + tokens(5, 3), tokens(6, 110), tokens(7, 1)),
        (question, opening, opening + tokens(3, 30)),
        (context[:20], context[20:], []),
        ([], tokens(8, 6), tokens(9, 5)),
    ]
    return [PairRequest(row, *each) for row, each in enumerate(parts)]


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def greedy_tokens(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_greedy(results, requests, model, tokenizer, count):
    for result, request in zip(results, requests, strict=True):
        expected = greedy_tokens(model, request.token_ids, count, do_sample=False)
        assert set(result.texts) == {tokenizer.decode(expected, skip_special_tokens=True)}
        assert set(result.token_counts) == {len(expected)}


@torch.no_grad()
def answer_logp(model, prompt, answer):
    ids = torch.tensor(prompt + answer)
    logps = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return logps[max(len(prompt) - 1, 0) :].sum().item()


def assert_logps(results, requests, model):
    for result, pair in zip(results, requests, strict=True):
        assert abs(result.chosen - answer_logp(model, pair.prompt_ids, pair.chosen_ids)) < 2e-3
        assert abs(result.rejected - answer_logp(model, pair.prompt_ids, pair.rejected_ids)) < 2e-3


def assert_both_engines_match(folder, model, **settings):
    requests, pairs = mixed_prompts(), mixed_pairs()
    settings["max_num_batched_tokens"] = 128
    generator = engine_for("generate", folder, temperature=0, n=2, **settings)
    assert_greedy(drain(generator, requests), requests, model, tiny_tokenizer(), 12)
    scorer = engine_for("precompute", folder, **settings)
    assert_logps(drain(scorer, pairs), pairs, model)
    return generator.notes + scorer.notes
