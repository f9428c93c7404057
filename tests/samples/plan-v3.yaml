version: 3
job: dpo
framework: trl
model: Qwen/Qwen2.5-0.5B-Instruct
pinned: {}
derived:
  dataloader_num_workers: 0
  optim: adamw_torch_fused
  dtype: float32
  max_length: 1024
  use_liger_kernel: false
  bf16: false
  fp16: false
  precompute_ref_log_probs: false
  activation_offload: false
  lora_rank: 4
  lora_dropout: 0.0
  strategy: ddp
  parameter_offload: false
  optimizer_offload: false
  torch_version: 2.13.0
  transformers_version: 5.27.1
  trl_version: 1.20.0
  peft_version: 0.22.0
  accelerate_version: 1.16.0
  mean_length: 124.6
  longest_length: 316
  total_training_steps: 4000
  train_batch_size: 16
epochs:
  passes: 3.0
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
  nodes: 1
  memory_mib: 23537
  cpus: 2
  host_memory_mib: 24102
  devices:
  - cpu
confirmed:
  tuned:
    actor_micro_batch: 16
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
  peak_mib: 774.3
  settings:
    dtype: float32
    trust_remote_code: false
    max_length: 1024
    mean_length: 124.6
    longest_length: 316
    train_batch_size: 16
    actor_micro_batch: 16
    total_training_steps: 4000
    lora_rank: 4
    lora_target_modules:
    - q_proj
    - v_proj
    gradient_checkpointing: false
    strategy: ddp
    sequence_parallel_size: 1
    parameter_offload: false
    optimizer_offload: false
    activation_offload: false
    dataloader_num_workers: 0
    trl_version: 1.20.0
    transformers_version: 5.27.1
    torch_version: 2.13.0
    peft_version: 0.22.0
    accelerate_version: 1.16.0
    gradient_accumulation_steps: 1
    sync_each_batch: true
    bf16: false
    fp16: false
    optim: adamw_torch_fused
    attn_implementation: sdpa
    lora_dropout: 0.0
    load_in_4bit: false
    load_in_8bit: false
    double_quant: false
    use_liger_kernel: false
    precompute_ref_log_probs: false
    ref_logps_given: false
  context: 5d3dcd7c7be23db0
  environment:
    cards: CPU (x86_64)
    vramplan: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    peft: 0.22.0
    trl: 1.20.0
    accelerate: 1.16.0
  created: '2026-12-31T12:48:06+00:00'
notes:
- 'The command does not carry these facts of the job. To `vramplan check` it, add: --set torch_version=2.13.0
  --set transformers_version=5.27.1 --set trl_version=1.20.0 --set peft_version=0.22.0 --set accelerate_version=1.16.0
  --set mean_length=124.6 --set longest_length=316'
candidates:
- tuned:
    actor_micro_batch: 16
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 774.3
    peak_low_mib: 767.9
    peak_high_mib: 780.7
    limiting_stage: training
    stages:
      loading: 619.5
      reference: 774.3
      training: 774.3
      optimizer_step: 619.5
    basis: measured
    shortfall_mib: 0.0
    terms:
      loading:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        allocator_slack: 0.0
        learned: -285.9241035733334
      reference:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        activations: 120.75
        inference_pass: 52.5
        allocator_slack: 60.637499999999996
        learned: -364.32130049926394
        learned_cache: -0.7011915101626429
      training:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        activations: 120.75
        output_head: 36.38671875
        allocator_slack: 42.262499999999996
        learned: -330.03995287501925
        learned_cache: -0.4887092343557814
      optimizer_step:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        allocator_slack: 0.0
        learned: -285.92410365290687
    notes:
    - Corrected by 1 of your measurements.
  why: The fastest setting that a trial confirmed.
- tuned:
    actor_micro_batch: 16
    gradient_accumulation_steps: 1
    gradient_checkpointing: true
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 701.6
    peak_low_mib: 684.7
    peak_high_mib: 718.5
    limiting_stage: training
    stages:
      loading: 619.5
      reference: 634.0
      training: 701.6
      optimizer_step: 619.5
    basis: analytic
    shortfall_mib: 0.0
    terms:
      loading:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        allocator_slack: 0.0
        learned: -285.9241035733334
      reference:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        activations: 12.0
        inference_pass: 52.5
        allocator_slack: 22.575
        learned: -358.2909413594133
        learned_cache: -0.26104965313414413
      training:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0011393229166666672
        activations: 3.0
        layer_in_use: 85.875
        allocator_slack: 31.10625
        learned: -323.4312798320649
        learned_cache: -0.35970213833018694
      optimizer_step:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        allocator_slack: 0.0
        learned: -285.92410365290687
    notes:
    - Corrected by 1 of your measurements.
  why: 'a micro-batch of 16 takes 1 pass a step on each GPU; checkpointing costs a second forward pass
    but frees the room for that; no need to precompute: the reference is the model with its adapter off'
- tuned:
    actor_micro_batch: 8
    gradient_accumulation_steps: 2
    gradient_checkpointing: false
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 695.1
    peak_low_mib: 685.5
    peak_high_mib: 704.8
    limiting_stage: training
    stages:
      loading: 619.5
      reference: 661.5
      training: 695.1
      optimizer_step: 619.5
    basis: analytic
    shortfall_mib: 0.0
    terms:
      loading:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        allocator_slack: 0.0
        learned: -285.9241035733334
      reference:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        activations: 60.375
        inference_pass: 26.25
        allocator_slack: 30.318749999999998
        learned: -360.48198392379555
        learned_cache: -0.35059575508132146
      training:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        activations: 60.375
        output_head: 34.88671875
        allocator_slack: 21.131249999999998
        learned: -326.45085237456505
        learned_cache: -0.2443546171778907
      optimizer_step:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        allocator_slack: 0.0
        learned: -285.92410365290687
    notes:
    - Corrected by 1 of your measurements.
  why: 'a micro-batch of 8 takes 2 passes a step on each GPU; there is room to keep activations, so nothing
    is computed twice; no need to precompute: the reference is the model with its adapter off'
- tuned:
    actor_micro_batch: 2
    gradient_accumulation_steps: 8
    gradient_checkpointing: false
  prediction:
    label: within_margin
    approved: true
    p_fit: 1.0
    peak_mib: 619.5
    peak_low_mib: 602.2
    peak_high_mib: 676.5
    limiting_stage: optimizer_step
    stages:
      loading: 619.5
      reference: 579.8
      training: 614.8
      optimizer_step: 619.5
    basis: analytic
    shortfall_mib: 0.0
    terms:
      loading:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        allocator_slack: 0.0
        learned: -285.9241035733334
      reference:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        activations: 15.09375
        inference_pass: 8.7216796875
        allocator_slack: 8.335400390624999
        learned: -357.6429186008833
        learned_cache: -0.09638774665368174
      training:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        activations: 15.09375
        output_head: 12.89501953125
        allocator_slack: 5.2828124999999995
        learned: -323.8229390060974
        learned_cache: -0.061088654294472675
      optimizer_step:
        runtime: 520
        trl_command: 385
        weights: 0.415771484375
        optimizer_state: 0.013671875
        gradients: 0.0068359375
        allocator_slack: 0.0
        learned: -285.92410365290687
    notes:
    - Corrected by 1 of your measurements.
  why: 'a micro-batch of 2 takes 8 passes a step on each GPU; there is room to keep activations, so nothing
    is computed twice; no need to precompute: the reference is the model with its adapter off'
trials:
- tuned:
    actor_micro_batch: 16
    gradient_accumulation_steps: 1
    gradient_checkpointing: false
  outcome: within_margin
  peak_mib: 774.3
  seconds: 19.32
  context: 5d3dcd7c7be23db0
  rate: 4352.7
  run_seconds: 3664.0
  speed_error: 0.046
timeline:
  step_seconds: 0.2
  device_mib:
  - [15, 41, 85, 105, 140, 147, 156, 165, 167, 168, 169, 170, 170, 199, 256, 296, 307, 319, 328, 329,
    337, 343, 348, 358, 362, 380, 393, 398, 399, 408, 415, 421, 427, 436, 450, 465, 466, 475, 481, 497,
    500, 505, 510, 515, 515, 524, 530, 599, 693, 745, 749, 761, 774, 741, 723, 657, 721, 723, 716, 717,
    717, 639, 662, 668, 668, 630, 687, 694, 679, 679, 665, 663, 683, 671, 610, 663, 666, 657, 643, 679,
    700, 684, 684, 684, 679, 695, 682, 622, 671, 685, 669, 609, 671, 681, 697, 681, 577]
from_script: true
