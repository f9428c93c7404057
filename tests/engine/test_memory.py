"""The memory terms against the tensors that the engines really make."""

import pytest
from torch.profiler import profile

from tests.engine.helpers import drain, engine_for, prompts, tokens
from tests.tiny import save_tiny_model
from vramplan.core.units import MIB
from vramplan.core.work import PairRequest
from vramplan.devices import local_hardware
from vramplan.frameworks.builtin.memory import footprint


def peak_of_new_tensors_mib(function):
    with profile(profile_memory=True) as profiler:
        function()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / MIB


def predicted_tensors_mib(job):
    others = {"runtime", "weights", "allocator slack", "checkpoint pages"}
    stages = footprint(job, local_hardware("cpu")).terms.values()
    return max(sum(mib for name, mib in terms.items() if name not in others) for terms in stages)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_predicted_cache_is_the_allocated_one(tiny_model, dtype):
    engine = engine_for("generate", tiny_model, dtype=dtype, n=3, longest_prompt_length=90)
    drain(engine, prompts(tokens(0, 50)))
    pools = engine._cache.shared, engine._cache.prompts, engine._cache.own
    allocated = sum(each.nbytes for pool in pools for pair in pool.layers.values() for each in pair)
    assert footprint(engine.job, local_hardware("cpu")).kv_cache_mib == allocated / MIB


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("precompute", {"max_num_batched_tokens": 4096, "longest_length": 200}),
        ("generate", {"max_num_batched_tokens": 4096, "max_num_seqs": 64}),
        ("generate", {"max_num_batched_tokens": 128, "max_num_seqs": 256, "n": 4}),
    ],
)
def test_the_predicted_tensors_are_those_of_the_worst_case(tmp_path, kind, settings):
    save_tiny_model(tmp_path, intermediate_size=256)
    if kind == "generate":
        settings = settings | {"longest_prompt_length": 200, "temperature": 0}
        requests = prompts(tokens(0, 200))
    else:
        requests = [PairRequest(0, tokens(0, 100), tokens(1, 100), tokens(2, 100))]
    engine = engine_for(kind, tmp_path, **settings)
    measured = peak_of_new_tensors_mib(lambda: engine.stress(requests))
    assert predicted_tensors_mib(engine.job) == pytest.approx(measured, rel=0.15)
