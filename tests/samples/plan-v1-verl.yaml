version: 1
job: grpo
framework: verl
model: Qwen/Qwen2.5-7B-Instruct
pinned:
  vllm_version: 0.18.0
derived:
  train_batch_size: 1024
  assume_lengths: cap
hardware:
  card:
    name: H100-80GB
    backend: cuda
    total_mib: 81559
    usable_mib: 81080
    bandwidth_gb_s: 3350.0
    tflops: 989.0
    bf16: true
  gpu_count: 8
notes:
- Assumed train_batch_size=1024, rollout_n=5, max_prompt_length=512, max_response_length=512. Give your
  own with --set.
- Give --cpus, the cores of a node, to get a data-loader worker count.
candidates:
- tuned:
    actor_micro_batch: 16
    rollout_logprob_micro_batch: 32
    ref_logprob_micro_batch: 32
    rollout_tp_size: 1
    vllm_gpu_memory_utilization: 0.4
    parameter_offload: false
    optimizer_offload: false
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 62058.6
    peak_low_mib: 58820.2
    peak_high_mib: 65297.0
    limiting_stage: update
    stages:
      startup: 15404.5
      rollout: 52726.9
      log_prob: 46178.2
      update: 62058.6
      optimizer_step: 25069.3
      weight_sync: 37852.4
      wake_up: 49446.6
    basis: extrapolated
    kv_cache_mib: 16500.4
    host_mib: 102779.3
    shortfall_mib: 0.0
    terms:
      startup:
        driver_reserve: 479.0
        contexts: 1591.68
        weights: 3663.365334179687
        build_buffers: 9670.5
      rollout:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        stranded_cache: 1457.5892500000002
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        vllm_weights: 14533.6357421875
        kv_cache: 16500.3642578125
        vllm_idle_activations: 408.4934
        prefill: 1199.0696
        sampler: 554.7366
        sampler_cache: 361.27079999999995
        sampler_growth: 1138.744566083445
        residual: 46.9
      log_prob:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        gathered_weights: 3492.2016550781254
        unreused_cache: 1271.35
        scoring_logits: 21027.600000000002
        scoring_activations: 3753.6672
        residual: 107.3
      update:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        gathered_weights: 3492.2016550781254
        unreused_cache: 1271.35
        gradients: 3640.487457885742
        unsharded_gradients: 21388.998630371094
        gathered_gradients: 1396.0484999999999
        logits: 9673.1712
        layer_activations: 1222.5328
        checkpoints: 3416.0447999999997
        residual: 31.7
      optimizer_step:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        unreused_cache: 1271.35
        gradients: 3640.487457885742
        optimizer_temporaries: 3631.408935546875
      weight_sync:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        stranded_cache: 1457.5892500000002
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        vllm_weights: 14533.6357421875
        exported_weights: 3265.2774
        weights_bucket: 2048.0
        residual: 21.8
      wake_up:
        driver_reserve: 479.0
        contexts: 1591.68
        vllm_buffers: 256.0
        cuda_graphs: 562.1678999999999
        weights: 3663.365334179687
        stranded_cache: 1457.5892500000002
        optimizer_state: 7304.215932958985
        reference_embeddings: 2669.6439
        vllm_weights: 14533.6357421875
        kv_cache: 16500.3642578125
        vllm_idle_activations: 408.4934
        residual: 20.4
    notes:
    - 'Assumes prompts of 512 and responses of 512 tokens: the cap. Set mean_prompt_length and mean_response_length
      where you know them.'
    - 'Beyond the measured runs: GPU count, this card.'
  why: a micro-batch of 16 takes 40 passes a step on each GPU; nothing is offloaded, which made measured
    steps faster; one vLLM engine on each GPU needs no collectives
