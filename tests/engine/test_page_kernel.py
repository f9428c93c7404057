"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for three cards."""

import sys

import pytest
import torch

from tests.engine.helpers import assert_greedy, drain, engine_for, mixed_prompts, reference
from tests.tiny import save_tiny_model, tiny_tokenizer
from vramplan.devices.interpreter import Interpreter
from vramplan.engine import decode, page_attention, pools

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
# The most that one block may take, by compute capability.
SHARED_MEMORY_KIB = {75: 64, 80: 163, 90: 227}
checked = page_attention.checked_triton.__wrapped__


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function where Triton interprets. That is settled when Triton is first imported."""
    with Interpreter(env={"TRITON_INTERPRET": "1"}) as child:

        def call(function, *arguments):
            child.send(function, *arguments)
            return child.receive()

        yield call


def chosen_kernel(dtype, dim, softcap):
    return checked(CPU, dtype, dim, softcap).__name__


def assert_greedy_through_triton(folder):
    from vramplan.engine.page_kernel import in_triton

    decode.kernel_for = lambda *_: in_triton
    pools.PagedPool._has_keys_by_dim = lambda *_: False  # As on a GPU.
    requests = mixed_prompts()
    engine = engine_for("generate", folder, temperature=0, n=2, max_num_seqs=12, max_new_tokens=4)
    assert_greedy(drain(engine, requests), requests, reference(folder), tiny_tokenizer(), 4)


@pytest.mark.parametrize("case", [(torch.float32, 24, None), (torch.float16, 128, 2.0)])
def test_it_matches_the_torch_path(interpreted, case):
    assert interpreted(chosen_kernel, *case) == "in_triton"


def test_greedy_text_through_it_equals_transformers(interpreted, tmp_path):
    features = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}
    save_tiny_model(tmp_path, "gemma2", tie_word_embeddings=False, **features)
    interpreted(assert_greedy_through_triton, tmp_path)


def ignoring_the_mask(layer, queries, query_rows, stored, bias):
    return page_attention.in_torch(layer, queries, query_rows, stored, bias * 0)


def without_a_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("kernel", [ignoring_the_mask, without_a_compiler])
def test_a_kernel_that_differs_or_fails_is_not_used(monkeypatch, kernel):
    monkeypatch.setattr("vramplan.engine.page_kernel.in_triton", kernel)
    assert checked(CPU, torch.bfloat16, 64, None) is page_attention.in_torch


def test_without_triton_torch_attends(monkeypatch):
    monkeypatch.setitem(sys.modules, "vramplan.engine.page_kernel", None)
    assert checked(CPU, torch.float32, 64, None) is page_attention.in_torch


@pytest.mark.parametrize(
    ("capability", "dtype", "rows", "dim", "softcap"),
    [
        (75, torch.float16, 4, 64, None),
        (75, torch.float16, 512, 256, 50.0),
        (80, torch.bfloat16, 512, 128, None),
        (80, torch.float32, 4, 96, None),
        (90, torch.bfloat16, 512, 128, 50.0),
    ],
)
def test_it_compiles(capability, dtype, rows, dim, softcap, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from vramplan.engine.page_kernel import OPTIONS, attend_to_pages, constants

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    element = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    fixed = constants(rows, dim, dtype, softcap)
    kinds = [element, "*i64", element, element, "*fp32", element, "*fp32", *["i32"] * 5]
    signature = zip(attend_to_pages.arg_names, kinds + ["constexpr"] * len(fixed), strict=True)
    source = ASTSource(attend_to_pages, dict(signature), fixed)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY_KIB[capability] * 1024
