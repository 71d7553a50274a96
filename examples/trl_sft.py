"""Fine-tunes a vision-language model with TRL's SFTTrainer. The one line that is not TRL's own is `attach`.

torchrun --nproc_per_node 2 examples/trl_sft.py --model HuggingFaceTB/SmolVLM-256M-Instruct \
    --data trl-lib/llava-instruct-mix --output_dir out
"""

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

from vlm_data_plugin import attach

parser = HfArgumentParser(SFTConfig)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True, help="with `images`, and `messages` or `prompt` and `completion`")
args, own = parser.parse_args_into_dataclasses()

splits = load_dataset(own.data)
trainer = SFTTrainer(own.model, args, train_dataset=splits["train"], eval_dataset=splits.get("test"))
attach(trainer)
trainer.train(args.resume_from_checkpoint)
