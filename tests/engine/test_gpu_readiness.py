"""What makes the engines fast and right on a GPU, as far as a CPU can show it."""

import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.helpers import drain, engine_for, mixed_pairs, mixed_prompts, prompts, tokens
from vramplan.core.work import PairRequest
from vramplan.engine import decode, loading, page_attention, sampling
from vramplan.engine.loading import split_evenly

pytestmark = pytest.mark.slow

# Their results, or the shapes of their results, are known only when the device has caught up.
WAITING_METHODS = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
WAITING_KERNELS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


@pytest.fixture(autouse=True)
def attention_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(decode, "kernel_for", lambda *_: page_attention.in_torch)


class Kernels(TorchDispatchMode):
    """Each operator that runs, and the largest new tensor."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        # In inference mode, operators such as matmul and reshape arrive whole and hide copies.
        with self:
            result = function.decompose(*arguments, **options or {})
        if result is not NotImplemented:
            return result
        result = function(*arguments, **options or {})
        self.counts[function.overloadpacket.__name__] += 1
        old = {each.untyped_storage().data_ptr() for each in tensors_in((arguments, options))}
        new = [each for each in tensors_in(result) if each.untyped_storage().data_ptr() not in old]
        self.largest = max([self.largest, *(each.numel() for each in new)])
        return result


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += function.__name__ in WAITING_METHODS
        return function(*arguments, **options or {})


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def decoding(model, rows, context_tokens=50, own_tokens=10, **settings):
    """An engine whose next step only decodes."""
    settings = {"n": 2, "max_num_seqs": 2 * rows, "longest_prompt_length": 2000} | settings
    engine = engine_for("generate", model, **settings)
    engine._stops._end_ids = []
    context = tokens(0, context_tokens)
    for request in prompts(*([*context, 3 + n, *tokens(n, own_tokens)] for n in range(rows))):
        engine.submit(request)
    engine.step()
    return engine


def python_lines(function):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if "vramplan" in frame.f_globals.get("__name__", "") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("temperature", [0, 5])
def test_kernels_and_python_lines_do_not_grow_with_the_batch(tiny_model, temperature):
    work = []
    for rows in (10, 100):
        engine = decoding(tiny_model, rows, temperature=temperature)
        with Kernels() as kernels:
            engine.step()
        work.append((kernels.counts, python_lines(engine.step)))
    assert work[0] == work[1]
    assert work[0][0]["bmm"] > 0 < work[0][1]


@pytest.mark.parametrize(("temperature", "waits"), [(0, 1), (0.05, 1), (5, 2)])
def test_a_decode_step_waits_for_the_device_at_most_twice(tiny_model, temperature, waits):
    engine = decoding(tiny_model, 10, temperature=temperature)
    with Waits() as seen:
        engine.step()
    assert seen.count == waits
    with Kernels() as kernels:
        engine.step()
    assert not WAITING_KERNELS & kernels.counts.keys()


@pytest.mark.parametrize(("context_tokens", "own_tokens"), [(1500, 1), (1, 1500)])
def test_a_decode_step_does_not_copy_the_cache(tiny_model, context_tokens, own_tokens):
    engine = decoding(
        tiny_model, 2, context_tokens, own_tokens, temperature=0, mean_prompt_length=1600
    )
    with Kernels() as kernels:
        engine.step()
    one_layers_keys_of_one_sequence = 1500 * 2 * 16
    assert 0 < kernels.largest < 0.6 * one_layers_keys_of_one_sequence


def test_prefill_never_holds_the_square_of_a_long_context(tiny_model):
    generator = engine_for("generate", tiny_model, max_new_tokens=1)
    scorer = engine_for("precompute", tiny_model)
    with Kernels() as kernels:
        drain(generator, prompts(tokens(0, 2000)))
        drain(scorer, [PairRequest(0, tokens(0, 2000), [5], [6])])
    assert 2000 < kernels.largest < 2000**2 / 10


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("generate", {}, "tf32"),
        ("generate", {"temperature": 0}, "ieee"),
        ("precompute", {}, "ieee"),
    ],
)
def test_tf32_is_on_only_for_sampling(tiny_model, request, kind, settings, expected):
    matmul = torch.backends.cuda.matmul
    users_own = "ieee" if expected == "tf32" else "tf32"
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = users_own
    engine, seen = engine_for(kind, tiny_model, **settings), set()
    engine._model.module.model.register_forward_hook(lambda *_: seen.add(matmul.fp32_precision))
    drain(engine, mixed_prompts() if kind == "generate" else mixed_pairs())
    assert (seen, matmul.fp32_precision) == ({expected}, users_own)


class SameDevice(TorchDispatchMode):
    """Fails where devices mix, as CUDA would. On the CPU it allows nothing but copies."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        inputs = [each for each in tensors_in((arguments, options)) if each.ndim]
        assert len({each.device for each in inputs}) <= 1, function
        if inputs and not inputs[0].is_meta:
            assert function.overloadpacket.__name__ in {
                "to",
                "_to_copy",
                "lift_fresh",
                "detach",
                "resolve_conj",
                "resolve_neg",
            }
        return function(*arguments, **options or {})


@pytest.mark.parametrize("kind", ["generate", "precompute"])
def test_no_tensor_is_made_on_the_wrong_device(tiny_model, monkeypatch, kind):
    """With the model on torch's `meta` device, the CPU may only be copied from and to."""
    model = loading.Model
    monkeypatch.setattr(loading, "Model", lambda module: model(module.to("meta")))
    engine = engine_for(kind, tiny_model)
    readings = iter([sampling._IN_THE_TAIL] * (kind == "generate"))

    def read_back(tensor):
        assert tensor.is_meta
        return torch.full(tensor.shape, next(readings, 5), dtype=tensor.dtype)

    monkeypatch.setattr(torch.Tensor, "cpu", read_back)
    requests = mixed_prompts() if kind == "generate" else mixed_pairs()
    with SameDevice():
        engine.stress(requests)
        assert len(drain(engine, requests)) == len(requests)


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("gpt2", True), ("opt", True)])
def test_a_split_places_every_weight_and_shares_the_layers_evenly(model_type, tied):
    config = AutoConfig.for_model(model_type, num_hidden_layers=6, tie_word_embeddings=tied)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    placed = split_evenly(skeleton, 6, ["cuda:0", "cuda:1", "cuda:2"])
    for name, _ in skeleton.named_parameters():
        assert sum(name.startswith(f"{module}.") for module in placed) == 1
    layers = [device for module, device in placed.items() if module[-1].isdigit()]
    assert layers == ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cuda:2", "cuda:2"]
    assert placed["lm_head"] == ("cuda:0" if tied else "cuda:2")
