#!/bin/sh
# LoRA on 8 GPUs. The dataset is from examples/shapes.py; put your own there. Further flags are passed on.
NPROC_PER_NODE="${NPROC_PER_NODE:-8}" MAX_PIXELS=1003520 swift sft \
    --custom_register_path "$(vlm-stream register-path)" \
    --model Qwen/Qwen2.5-VL-7B-Instruct \
    --tuner_type lora --lora_rank 16 --target_modules all-linear \
    --dataset output/shapes/shapes.jsonl \
    --max_length 4096 \
    --split_dataset_ratio 0.05 \
    --dataloader_num_workers 16 \
    --output_dir output/lora \
    --num_train_epochs 1 \
    --per_device_train_batch_size 2 \
    --gradient_accumulation_steps 4 \
    --learning_rate 1.0e-4 \
    --torch_dtype bfloat16 \
    --logging_steps 10 \
    --save_steps 500 \
    --eval_steps 500 \
    "$@"
