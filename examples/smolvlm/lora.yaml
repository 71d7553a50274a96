dataset_loader: vlm_stream

model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
template: smolvlm
stage: sft
do_train: true
finetuning_type: lora
lora_target: o_proj,up_proj,down_proj  # names that only the language model has
disable_gradient_checkpointing: true

dataset_dir: output/shapes
dataset: shapes
cutoff_len: 256

output_dir: output/smolvlm
overwrite_output_dir: true
max_steps: 12
per_device_train_batch_size: 1
learning_rate: 2.0e-3
logging_steps: 1
save_strategy: "no"
report_to: none
use_cpu: true
