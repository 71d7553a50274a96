"""Fine-tunes the real SmolVLM-256M-Instruct on a CPU: `make smolvlm`.

LLaMA-Factory has no template for this model, so the script registers one and then starts the usual training.
The loader needs nothing from it: it counts and fits through whatever template is registered.
"""

from dataclasses import dataclass

from llamafactory.data.formatter import EmptyFormatter, StringFormatter
from llamafactory.data.mm_plugin import BasePlugin
from llamafactory.data.template import register_template
from llamafactory.train.tuner import run_exp


@dataclass
class SmolVLMPlugin(BasePlugin):
    """Shows each image whole, as 64 tokens, rather than split into tiles."""

    def process_messages(self, messages, images, videos, audios, processor):
        self._validate_input(processor, images, videos, audios)
        self._validate_messages(messages, images, videos, audios)
        edge = "<fake_token_around_image>"
        span = f"{edge}<global-img>{self.image_token * processor.image_seq_len}{edge}"
        return [{**message, "content": message["content"].replace("<image>", span)} for message in messages]

    def _get_mm_inputs(self, images, videos, audios, processor):
        processor.image_processor.do_image_splitting = False
        return super()._get_mm_inputs(images, videos, audios, processor)


register_template(
    name="smolvlm",
    format_prefix=EmptyFormatter(slots=["<|im_start|>"]),
    format_user=StringFormatter(slots=["User:{{content}}<end_of_utterance>\nAssistant:"]),
    format_assistant=StringFormatter(slots=[" {{content}}<end_of_utterance>\n"]),
    stop_words=["<end_of_utterance>"],
    mm_plugin=SmolVLMPlugin(image_token="<image>", video_token=None, audio_token=None),
)

if __name__ == "__main__":
    run_exp()
