"""Fine-tunes any vision-language model that has a chat template, in a plain PyTorch loop. Run it again to resume.

python examples/plain_loop.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data train.jsonl --output_dir out

For several GPUs, start it with `torchrun --nproc-per-node N` in place of `python`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlm_data_plugin import ChatEncoder, DataLoader, open_dataset

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--data", nargs="+", required=True, help="files or folders of conversations, which are mixed")
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--max_length", type=int, default=2048)
parser.add_argument("--batch_size", type=int, default=1)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--save_steps", type=int, default=500)
args = parser.parse_args()

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if world_size > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

encoder = ChatEncoder(AutoProcessor.from_pretrained(args.model), args.max_length)
dataset = open_dataset(args.data, encoder)
loader = DataLoader(dataset, args.batch_size, rank=rank, world_size=world_size, output_dir=args.output_dir)

model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
# A batch of text alone leaves the vision tower unused.
forward = DistributedDataParallel(model, find_unused_parameters=True) if world_size > 1 else model

checkpoint, step = args.output_dir / "checkpoint.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loader"])
    step = saved["loader"]["step"]

with loader:
    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = forward(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}")
            if rank == 0 and (step % args.save_steps == 0 or step == args.epochs * len(loader)):
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "loader": loader.state_dict(),
                }
                draft = checkpoint.with_suffix(".part")  # so that a kill leaves the last checkpoint whole
                torch.save(state, draft)
                draft.replace(checkpoint)

if world_size > 1:
    dist.destroy_process_group()
