"""Each rank's weights, gradient buffers and optimizer state, against megatron-core's own.

It builds one rank at a time on the CPU, under torch's fake process group. Transformer Engine
needs a GPU, so the precision-aware optimizer and offload are not compared.
"""

import contextlib
import json
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from vramplan.core import Settings
from vramplan.core.models import load_shape
from vramplan.memory import megatron_layouts
from vramplan.memory.megatron import MegatronRank
from vramplan.memory.parallel import ParallelLayout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

GPUS = 16
DENSE = {
    **{"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024},
    **{"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32},
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "dense": DENSE | {"tie_word_embeddings": False},
    "tied": DENSE | {"tie_word_embeddings": True},
    "experts": DENSE | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": []},
    "dense first": DENSE | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0, 1]},
}
SPLIT = {"train_tp_size": 2, "tp_sequence_parallel": True}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {**(kwargs or {})}
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        result = args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")  # Its optimizers go by this name.
        return result


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    pytest.importorskip("megatron.core")  # Here and below, as it takes seconds.
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())


@pytest.fixture
def shape_of(tmp_path):
    def load(model):
        (tmp_path / "config.json").write_text(json.dumps(model))
        return load_shape(str(tmp_path))

    return load


@contextlib.contextmanager
def as_rank(rank, layout):
    from megatron.core import parallel_state

    dist.init_process_group("fake", rank=rank, world_size=layout.gpus, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.pipeline,
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.expert,
            expert_tensor_parallel_size=layout.expert_tensor,
            create_gloo_process_groups=False,
        )
        with OnTheCpu():
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def their_config(model, layout):
    """Neither sequence nor context parallelism moves a weight, and both need a GPU library."""
    from megatron.core.transformer import TransformerConfig

    layers, has_experts = model["num_hidden_layers"], "num_experts" in model
    routed = [int(at not in model.get("mlp_only_layers", ())) for at in range(layers)]
    experts = {
        "num_moe_experts": model.get("num_experts"),
        "moe_ffn_hidden_size": model.get("moe_intermediate_size"),
        "moe_layer_freq": routed,
        "qk_layernorm": True,
    }
    return TransformerConfig(
        num_layers=layers,
        hidden_size=model["hidden_size"],
        ffn_hidden_size=model["intermediate_size"],
        num_attention_heads=model["num_attention_heads"],
        num_query_groups=model["num_key_value_heads"],
        gated_linear_unit=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        num_layers_in_first_pipeline_stage=layout.first_layers,
        num_layers_in_last_pipeline_stage=layout.last_layers,
        account_for_embedding_in_pipeline_split=layout.counts_embedding,
        account_for_loss_in_pipeline_split=layout.counts_loss,
        **(experts if has_experts else {}),
    )


def their_bytes(model, settings, layout):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    config, sharded = their_config(model, layout), settings.distributed_optimizer
    module = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        model["vocab_size"],
        max_sequence_length=128,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.get("tie_word_embeddings", False),
        position_embedding_type="rope",
    ).bfloat16()
    reducing = DistributedDataParallelConfig(
        use_distributed_optimizer=sharded, grad_reduce_in_fp32=settings.fp32_gradients
    )
    wrapped = DistributedDataParallel(config, reducing, module)
    chain = get_megatron_optimizer(
        OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=sharded),
        [wrapped],
        use_gloo_process_groups=False,
    )
    state = []
    for adam in filter(None, (each.optimizer for each in chain.chained_optimizers)):
        masters = [weight for group in adam.param_groups for weight in group["params"]]
        for weight in masters:
            weight.grad = torch.zeros_like(weight)
        adam.step()
        state += [*masters, *(t for own in adam.state.values() for t in own.values() if t.dim())]
    buffers = [*wrapped.buffers, *wrapped.expert_parallel_buffers]
    return {
        "weights": sum(weight.nbytes for weight in module.parameters()),
        "gradients": sum(each.grad_data.nbytes for each in buffers),
        "optimizer_state": sum(tensor.nbytes for tensor in state),
    }


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("dense", {}),
        ("dense", {"train_tp_size": 4, "train_pp_size": 2, "fp32_gradients": False}),
        ("dense", {"train_tp_size": 2, "train_cp_size": 2}),
        ("dense", {"train_tp_size": 2, "distributed_optimizer": False}),
        ("dense", {"train_pp_size": 4, "first_stage_layers": 1, "last_stage_layers": 1}),
        ("dense", {"train_pp_size": 2, "pipeline_counts_embedding": 1, "pipeline_counts_loss": 1}),
        ("tied", {"train_tp_size": 2}),
        ("tied", {"train_pp_size": 2}),
        ("experts", {"train_ep_size": 8}),
        ("experts", SPLIT | {"train_ep_size": 4}),
        ("experts", SPLIT | {"train_ep_size": 4, "train_etp_size": 1, "train_pp_size": 2}),
        ("dense first", {"train_ep_size": 4, "train_pp_size": 2}),
    ],
)
def test_every_stage_holds_what_megatron_core_does(shape_of, name, given):
    model, settings = MODELS[name], Settings(**given)
    shape, layout = shape_of(model), ParallelLayout.of(settings, GPUS)
    assert list(megatron_layouts.problems(shape, settings, GPUS)) == []
    for stage in range(layout.pipeline):
        ours = MegatronRank(
            shape=shape, settings=settings, layout=layout, stage=stage, micro_batches=1
        )
        with as_rank(stage * GPUS // layout.pipeline, layout):
            assert ours.resident() == pytest.approx(their_bytes(model, settings, layout), rel=0.005)


@pytest.mark.parametrize(
    "given",
    [
        {"train_tp_size": 16},
        {"train_tp_size": 4, "train_pp_size": 8},
        {"train_pp_size": 16},
        {"train_ep_size": 2},
        {"train_pp_size": 4, "first_stage_layers": 3, "last_stage_layers": 2},
        {"train_pp_size": 2, "pipeline_counts_loss": True},
    ],
)
def test_a_layout_that_we_refuse_is_refused_by_megatron_core(shape_of, given):
    model, settings = MODELS["dense"], Settings(**given)
    layout = ParallelLayout.of(settings, GPUS)
    assert list(megatron_layouts.problems(shape_of(model), settings, GPUS))
    refusal = pytest.raises(
        (ValueError, RuntimeError, AssertionError), match=r"divisible|multiple|num_moe_experts"
    )
    with refusal, as_rank(0, layout):
        their_bytes(model, settings, layout)
