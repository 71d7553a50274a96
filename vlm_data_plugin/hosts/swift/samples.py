"""A row as a user's transform gets it: a record in ms-swift's standard format."""

from dataclasses import dataclass

from vlm_data_plugin.errors import Reason
from vlm_data_plugin.hosts.pairs import rejected_of
from vlm_data_plugin.hosts.swift.boxes import objects_of
from vlm_data_plugin.hosts.swift.rows import PreprocessorReader, check_messages
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.types import Record, Row


@dataclass(frozen=True)
class Samples:
    """A `SampleFormat`. In a pair, `rejected_response` is the worse reply, as text or else as messages."""

    reader: PreprocessorReader
    optional_keys = tuple(host.RowPreprocessor.standard_keys)
    optional_message_keys = ("loss", "loss_scale", "name")

    def to_sample(self, row: Row) -> Record:
        sample = {**row.fields, "messages": list(map(dict, row.messages))}
        if row.media_settings:
            sample["chat_template_kwargs"] = dict(row.media_settings)
        if row.marks:
            sample["objects"] = objects_of(row)
        if rejected_of(row):
            reply = list(map(dict, rejected_of(row)))
            is_text = reply == [{"role": "assistant", "content": reply[0]["content"]}]
            sample["rejected_response"] = reply[0]["content"] if is_text else reply
        return sample

    def to_row(self, sample: Record, home: str) -> Row:
        with blaming_the_row(Reason.MALFORMED_RECORD):
            check_messages(host.RowPreprocessor._check_messages, sample)
        return self.reader.row_of(sample, home)
