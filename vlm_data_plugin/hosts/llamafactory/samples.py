"""A row as a user's transform gets it: a record in LLaMA-Factory's sharegpt format, with OpenAI's names."""

from llamafactory.data import Template
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import DataArguments

from vlm_data_plugin.hosts.llamafactory.rows import ConverterReader
from vlm_data_plugin.hosts.pairs import rejected_of
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.types import Record, Row

_ROLES = {"observation": "tool", "function": "tool_call"}
_COLUMNS = ("messages", "images", "videos", "audios", "tools", "chosen", "rejected")


class Samples:
    """A `SampleFormat`. In a pair, `messages` ends with the chosen answer, and `rejected` is the other message."""

    optional_keys = optional_message_keys = ()

    def __init__(self, listed: DatasetAttr, data_args: DataArguments, finder: MediaFinder, template: Template) -> None:
        attributes = DatasetAttr(
            listed.load_from,
            listed.dataset_name,
            "sharegpt",
            ranking=listed.ranking,
            role_tag="role",
            content_tag="content",
            **{f"{role}_tag": _ROLES.get(role, role) for role in ("system", "user", "assistant", *_ROLES)},
            **{name: name for name in _COLUMNS},
        )
        self._takes_pairs = listed.ranking
        self._read = ConverterReader(attributes, data_args, finder, template)

    def to_sample(self, row: Row) -> Record:
        messages, rejected = (
            [{"role": _ROLES.get(message["role"], message["role"]), "content": message["content"]} for message in side]
            for side in (row.messages, rejected_of(row))
        )
        return {"messages": messages, "tools": row.fields["tools"]} | ({"rejected": rejected[0]} if rejected else {})

    def to_row(self, sample: Record, home: str) -> Row:
        if self._takes_pairs and sample["messages"]:
            *prompt, chosen = sample["messages"]
            sample = sample | {"messages": prompt, "chosen": chosen}
        return self._read(sample, home)
