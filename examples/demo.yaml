# `make demo` makes the model and the data, then runs this.
dataset_loader: vlm_stream

model_name_or_path: output/models/qwen2_5_vl
template: qwen2_vl
stage: sft
do_train: true
finetuning_type: full

dataset_dir: output/shapes
dataset: shapes
cutoff_len: 512  # too short for the largest pictures, which get fitted
val_size: 0.1

output_dir: output/demo
overwrite_output_dir: true
num_train_epochs: 1
per_device_train_batch_size: 4
learning_rate: 1.0e-2
logging_steps: 5
eval_strategy: epoch
save_strategy: "no"
report_to: none
use_cpu: true
