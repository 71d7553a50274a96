#!/bin/sh
# LoRA on a mixture-of-experts model with Megatron-SWIFT, on 8 GPUs. Packing makes no pass over the images.
# The dataset is from examples/shapes.py; put your own there. Further flags are passed on.
NPROC_PER_NODE="${NPROC_PER_NODE:-8}" IMAGE_MAX_TOKEN_NUM=1024 megatron sft \
    --custom_register_path "$(vlm-stream register-path)" \
    --model Qwen/Qwen3-VL-30B-A3B-Instruct \
    --tuner_type lora \
    --dataset output/shapes/shapes.jsonl \
    --split_dataset_ratio 0.05 \
    --tensor_model_parallel_size 2 \
    --sequence_parallel true \
    --expert_model_parallel_size 4 \
    --moe_aux_loss_coeff 1e-6 \
    --packing true \
    --max_length 8192 \
    --micro_batch_size 1 \
    --global_batch_size 16 \
    --num_train_epochs 1 \
    --lr 1e-4 \
    --recompute_granularity full \
    --recompute_method uniform \
    --recompute_num_layers 1 \
    --save_steps 200 \
    --output_dir output/megatron \
    "$@"
