# Full fine-tuning with ZeRO-3 on 8 GPUs: llamafactory-cli train examples/llamafactory/zero3.yaml
dataset_loader: vlm_stream

model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
template: qwen2_vl
image_max_pixels: 1003520
stage: sft
do_train: true
finetuning_type: full
deepspeed: examples/llamafactory/zero3.json

dataset_dir: output/shapes  # from examples/shapes.py; put your own here
dataset: shapes
cutoff_len: 4096
val_size: 0.05
dataloader_num_workers: 16  # a ceiling for each rank

output_dir: output/zero3
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
lr_scheduler_type: cosine
bf16: true
logging_steps: 10
save_steps: 500
eval_strategy: steps
eval_steps: 500
report_to: none
