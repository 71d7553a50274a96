"""Reads and encodes the rows of KTO, in which one answer is labelled as desirable or undesirable."""

from dataclasses import replace

from vlm_data_plugin.fitting.truncation import cut_features
from vlm_data_plugin.hosts.pairs import is_desirable, kto_side_name, lendable_answer, with_rejected
from vlm_data_plugin.hosts.swift.encoder import TemplateEncoder, has_labels
from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS, PreprocessorReader
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.media.frame_cache import FrameCache
from vlm_data_plugin.types import Columns, Encoded, Features, Record, Row

_BORROWED = "rejected_"  # ms-swift encodes the borrowed answer as the rejected side of a pair


class KtoReader(PreprocessorReader):
    """Reads a conversation with its `label`."""

    def row_of(self, fields: Record, home: str) -> Row:
        fields = {name: value for name, value in fields.items() if not name.startswith(_BORROWED)}
        return self.side_of(fields | {"label": is_desirable(fields.get("label"), "label")}, home)


class KtoEncoder(TemplateEncoder):
    """Encodes a row with its own answer, and with the answer that it borrows to estimate the KL divergence.

    Only the row's own answer counts towards the length limit. The borrowed answer is cut at that limit.
    """

    never_cut = "an answer with a KTO label"

    def __init__(self, template: Template, borrows_answers: bool, frame_cache: FrameCache) -> None:
        super().__init__(template, frame_cache=frame_cache)
        self.borrows_answers = borrows_answers

    def answer_to_lend(self, row: Row) -> str | None:
        return lendable_answer(row, self._check, [*PLACEHOLDERS.values(), "<bbox>", "<ref-object>"], self.limit)

    def _run_template(self, row: Row, media: Columns) -> Features:
        if self.borrows_answers and not any(item.blank for item in row.media):
            answer = {"role": "assistant", "content": row.borrowed} if row.borrowed else row.messages[-1]
            row = with_rejected(replace(row, borrowed=None), (answer,))
        return super()._run_template(row, media)

    def _encoded(self, row: Row, features: Features, media: Columns) -> Encoded:
        def load() -> Features:
            length = len(features.get(f"{_BORROWED}input_ids", ()))
            if length <= self.limit:
                return features
            side = {name.removeprefix(_BORROWED): features[name] for name in features if name.startswith(_BORROWED)}
            return features | {
                _BORROWED + name: value for name, value in cut_features(side, length, self.limit).items()
            }

        own = self._side(features, "chosen_")._replace(name=kto_side_name(features["label"]))
        return Encoded.of_sides([own], has_labels(features.get("chosen_labels", ())), load)
