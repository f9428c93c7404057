# For `vramplan train-dpo`, which takes the model, the rows and max_length from its folder.
use_peft: true
learning_rate: 5.0e-4
per_device_train_batch_size: 2
num_train_epochs: 1
gradient_checkpointing: false
bf16: false
save_strategy: "no"
report_to: none
