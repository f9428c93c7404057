import pytest

from vramplan import Hardware, Job, Predictor
from vramplan.core.units import MIB
from vramplan.frameworks.trl.memory import tensor_stages

A100, TWO_A100 = Hardware("A100-80GB"), Hardware("A100-80GB", 2)
MISTRAL, QWEN = "mistralai/Mistral-7B-v0.1", "Qwen/Qwen2.5-0.5B-Instruct"
OF_2024 = {
    "trl_version": "0.13",
    "transformers_version": "4.48.1",
    "peft_version": "0.13",
    "bf16": True,
}
PACKED_LORA = {
    "dtype": "bfloat16",
    "max_length": 4096,
    "packing": True,
    "attn_implementation": "flash_attention_2",
    "lora_rank": 16,
    "lora_target_modules": "q_proj,k_proj,v_proj,o_proj",
}


def tensors_mib(job, hardware=A100):
    return max(sum(terms.values()) for terms in tensor_stages(job, hardware).values()) / MIB


def head_bytes_per_logit(kind, rows, **settings):
    job = Job(kind, QWEN, "trl", dtype="bf16", lora_rank=8, actor_micro_batch=4, **settings)
    return tensor_stages(job, A100)["training"].get("output_head", 0) / rows / job.shape.vocab_size


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "allocated_mib"),
    [
        (MISTRAL, A100, {"actor_micro_batch": 8, "bf16": False}, 36948),
        (MISTRAL, A100, {"actor_micro_batch": 8, "transformers_version": "4.44.2"}, 34972),
        (MISTRAL, A100, {"actor_micro_batch": 8, "load_in_4bit": True}, 35288),
        (MISTRAL, TWO_A100, {"actor_micro_batch": 4, "strategy": "fsdp"}, 20943),
        (
            "meta-llama/Llama-2-70b-hf",
            TWO_A100,
            {
                "actor_micro_batch": 4,
                "strategy": "fsdp",
                "load_in_4bit": True,
                "double_quant": True,
            },
            69261,
        ),
    ],
)
def test_the_unfitted_tensors_are_those_that_fms_acceleration_logged(
    model, hardware, settings, allocated_mib
):
    job = Job("sft", model, **OF_2024 | PACKED_LORA | settings)
    assert tensors_mib(job, hardware) == pytest.approx(allocated_mib, rel=0.06)


@pytest.mark.parametrize(
    ("kind", "rows", "trl", "transformers", "measured_bytes"),
    [
        ("sft", 4 * 1024, "0.13", "4.48", 14),
        ("sft", 4 * 1024, "0.21", "4.55", 12),
        ("dpo", 8 * 1024, "0.13", "4.48", 16),
        ("dpo", 8 * 1024, "1.2", "5.5", 18),
        ("grpo", 4 * 512, "1.2", "5.5", 16),
    ],
)
def test_older_releases_hold_all_logits(kind, rows, trl, transformers, measured_bytes):
    versions = {"trl_version": trl, "transformers_version": transformers}
    assert head_bytes_per_logit(kind, rows, **versions) == measured_bytes
    assert head_bytes_per_logit(kind, rows, trl_version="1.15") < 2


def test_older_releases_have_their_own_defaults():
    job = Job("sft", QWEN, trl_version="0.18", transformers_version="4.52")
    as_run = job.replace(optim="adamw_torch", bf16=False)
    assert tensor_stages(job, A100) == tensor_stages(as_run, A100)
    for today in ({"optim": "adamw_torch_fused"}, {"bf16": True}):
        assert tensor_stages(job, A100) != tensor_stages(job.replace(**today), A100)


def test_sft_chunks_its_loss_from_1_7():
    assert head_bytes_per_logit("sft", 4096, trl_version="1.7") < 1


def test_liger_drops_the_logits_where_that_release_uses_its_loss():
    assert head_bytes_per_logit("sft", 4096, trl_version="0.21", use_liger_kernel=True) < 1
    assert head_bytes_per_logit("dpo", 8192, trl_version="0.21", use_liger_kernel=True) == 12
    assert head_bytes_per_logit("dpo", 8192, trl_version="0.26", use_liger_kernel=True) == 3


def test_packing_fills_rows_that_the_data_would_not():
    short = Job("sft", QWEN, lora_rank=8, max_length=4096, longest_length=256)
    assert tensors_mib(short.replace(packing=True)) == tensors_mib(
        short.without(["longest_length"])
    )


def test_a_packed_batch_without_flash_attention_gets_one_large_mask():
    job = Job("sft", MISTRAL, **PACKED_LORA).replace(attn_implementation="sdpa", use_liger_kernel=1)
    flattened, in_rows = (job.replace(trl_version=version) for version in ("1.17", "1.20"))
    mask_mib = (8 * 4096) ** 2 / MIB
    assert tensors_mib(flattened) > tensors_mib(in_rows) + mask_mib


def test_only_older_transformers_quantises_experts():
    job = Job("sft", "mistralai/Mixtral-8x7B-Instruct-v0.1", **PACKED_LORA, load_in_4bit=True)
    old, new = (tensor_stages(each, A100) for each in (job.replace(**OF_2024), job))
    assert old["training"]["weights"] < 27_000 * MIB < 85_000 * MIB < new["training"]["weights"]


def test_a_loss_that_this_trl_does_not_make_is_named():
    job, predictor = Job("sft", QWEN, loss_head="full_logits"), Predictor.load(learned=False)
    assert "taken to be another" in " ".join(predictor.predict(job, A100).notes)
    older = predictor.predict(job.replace(trl_version="0.21"), A100)
    assert "taken to be another" not in " ".join(older.notes)
