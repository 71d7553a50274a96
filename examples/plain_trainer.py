"""Fine-tunes any vision-language model that has a chat template, with a plain transformers Trainer.

python examples/plain_trainer.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data train.jsonl --output_dir out
"""

from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

from vlm_data_plugin import ChatEncoder, attach, open_dataset

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", required=True)
parser.add_argument("--data", nargs="+", required=True, help="files or folders of conversations, which are mixed")
parser.add_argument("--max_length", type=int, default=2048)
args, own = parser.parse_args_into_dataclasses()

encoder = ChatEncoder(AutoProcessor.from_pretrained(own.model), own.max_length)
dataset = open_dataset(own.data, encoder, seed=args.seed)
model = AutoModelForImageTextToText.from_pretrained(own.model)
trainer = Trainer(model, args, train_dataset=dataset, data_collator=encoder.collate)
attach(trainer)
trainer.train(args.resume_from_checkpoint)
