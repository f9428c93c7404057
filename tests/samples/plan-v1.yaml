version: 1
job: generate
framework: builtin
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: questions.txt
pinned:
  max_response_length: 24
  system: You are a patient science teacher. Answer in one or two plain sentences that a child of ten
    can follow, and name the cause first.
derived:
  mean_prompt_length: 48.8
  longest_prompt_length: 52
  input_rows: 8
  shared_prefix_length: 36
hardware:
  card:
    name: CPU
    backend: cpu
    total_mib: 24102
    usable_mib: 24102
    bandwidth_gb_s: 20.0
    tflops: 0.1
    bf16: true
  gpu_count: 1
  memory_mib: 2048
  cpus: 2
  host_memory_mib: 24102
  devices:
  - cpu
confirmed:
  tuned:
    devices_per_replica: 1
    max_num_seqs: 32
    max_num_batched_tokens: 256
  peak_mib: 1173.8
  context: ff38c3a51eb538df
  environment:
    cards: CPU (x86_64)
    vramplan: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    peft: 0.22.0
    trl: 1.20.0
  created: '2026-12-25T09:47:19+00:00'
candidates:
- tuned:
    devices_per_replica: 1
    max_num_seqs: 32
    max_num_batched_tokens: 256
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 1173.8
    peak_low_mib: 1164.1
    peak_high_mib: 1183.5
    limiting_stage: load
    stages:
      load: 1173.8
      prefill: 1021.1
      decode: 1041.4
    basis: measured
    kv_cache_mib: 67.7
    shortfall_mib: 0.0
    terms:
      load:
        runtime: 471.5625
        weights: 513.134033203125
        checkpoint pages: 256.5670166015625
        learned: -67.46354980468755
      prefill:
        runtime: 471.5625
        weights: 513.134033203125
        kv cache: 67.67578125
        activations: 6.75
        attention: 0.55224609375
        allocator slack: 3.651123046875
        learned: -42.257130056505304
      decode:
        runtime: 471.5625
        weights: 513.134033203125
        kv cache: 67.67578125
        activations: 0.84375
        logits: 20.0
        allocator slack: 10.421875
        learned: -42.257130056505304
    notes:
    - Corrected by 1 of your measurements.
  why: The fastest setting that a trial confirmed.
trials:
- tuned:
    devices_per_replica: 1
    max_num_seqs: 32
    max_num_batched_tokens: 256
  outcome: within_margin
  peak_mib: 1173.8
  seconds: 88.3
  context: ff38c3a51eb538df
last_run:
  peak_mib: 1178.4
  seconds: 402.91
  created: '2026-12-25T09:54:06+00:00'
  rows: 8
  failed: 0
timeline:
  step_seconds: 6.4
  device_mib:
  - [313, 385, 1178, 974, 978, 986, 990, 999, 1027, 1053, 1048, 1053, 1054, 1054, 1055, 1055, 1055, 1055,
    1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055,
    1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055,
    1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055, 1055]
