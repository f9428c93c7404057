"""The keys of the sections that decide memory, to tell a slip or a fork's key from NeMo RL's own.

They are those of its config classes and of its examples, in 0.7.0 and after it.
"""

from vramplan.core import spelling
from vramplan.frameworks.nemo_rl.config import NemoConfig
from vramplan.frameworks.nemo_rl.settings import DTENSOR, MEGATRON, VLLM, VLLM_ARGUMENTS, Parts
from vramplan.frameworks.trainer import own_keys
from vramplan.frameworks.trainer.fields import misspelt

# Beside the keys of our settings.
_OTHERS = {
    "policy": """
        activation_checkpointing_enabled dequantize_base_checkpoint disable_modelopt_layer_spec
        draft dtensor_cfg dynamic_batching generation generation_batch_size hf_config_overrides
        is_vlm make_sequence_length_divisible_by max_grad_norm megatron_cfg model_name
        offload_optimizer_for_logprob optimizer precision pretrained_checkpoint quant_batch_size
        quant_calib_data quant_calib_size quant_cfg quant_sequence_length refit_buffer_size_gb
        reward_model_cfg router_replay scheduler sequence_packing tokenizer
    """,
    DTENSOR: """
        _v2 automodel_kwargs clear_cache_every_n_steps custom_parallel_plan defer_fsdp_grad_sync
        enabled env_vars lora_cfg moe_parallelizer
    """,
    MEGATRON: """
        apply_rope_fusion attention_backend bias_activation_fusion calculate_per_token_loss
        checkpoint clear_memory_caches_before_refit converter_type cp_normalize cuda_graph_impl
        cuda_graph_modules cuda_graph_warmup_steps distributed_data_parallel_config
        do_not_average_loss empty_unused_memory_level enabled env_vars
        fine_grained_activation_offloading force_reconvert_from_hf fp8_cfg
        fused_linear_logprobs_chunk_size gradient_accumulation_fusion linear_ce_fusion_chunk_size
        model_overrides offload_modules optimizer peft pipeline_dtype radio_force_cpe_eval_mode
        recompute_granularity scale_loss_by_dp_cp_size scheduler track_moe_metrics train_iters
        transformer_impl use_fused_weighted_squared_relu use_gloo_process_groups
        freeze_* hybridep_* inference_* moe_* mtp_*
    """,
    VLLM: """
        async_engine cap_max_tokens_to_context distributed_executor_backend env_vars is_mx
        expose_http_server limit_mm_per_prompt load_format logprobs_mode max_model_len
        num_first_layers_in_bf16 num_last_layers_in_bf16 pipeline_parallel_size
        quantization_ignored_layer_kws reasoning_parser_plugin
        reset_encoder_cache_after_weight_update skip_tokenizer_init tool_parser_plugin use_deep_gemm
        use_tqdm video vllm_metrics_logger_interval zmq_refit_server_port enforce_monotonicity
        enable_* http_*
    """,
    # They are vLLM's own, so these are only the usual ones.
    VLLM_ARGUMENTS: """
        allowed_local_media_path block_size compilation_config cpu_offload_gb kernel_config
        disable_custom_all_reduce language_model_only limit_mm_per_prompt moe_backend
        num_gpu_blocks_override skip_mm_profiling speculative_config tokenizer
        attention_* enable_* mamba_* mm_*
    """,
}


def unknown(config: NemoConfig, parts: Parts) -> tuple[list[str], list[str]]:
    """The problems of keys that look like slips for a memory key, and a note on the others."""
    tables = (spelling.keys(kind, "nemo-rl") for kind in ("ppo", "sft"))
    ours = {name.rpartition(".") for table in tables for k in table.values() for name in k.names}
    slips, foreign = [], []
    for section, listed in _OTHERS.items():
        if not parts.uses(f"{section}."):
            continue
        deciding = sorted(name for parent, _, name in ours if parent == section)
        known = {*deciding, *listed.split()}
        starts = tuple(name[:-1] for name in known if name.endswith("*"))
        written = config.raw(section)
        for name in map(str, written if isinstance(written, dict) else ()):
            if name in known or name.startswith(starts):
                continue
            if meant := misspelt(name, deciding):
                slips.append(f"{section}.{name} is no key of NeMo RL. Did you mean {meant}?")
            else:
                foreign.append(f"{section}.{name}")
    note = f"Not known to vramplan, and ignored: {own_keys.listing(foreign)}."
    return slips[: own_keys.MOST_NAMED], [note] * bool(foreign)
