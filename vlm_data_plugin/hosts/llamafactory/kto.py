"""Encodes the rows of KTO, in which one answer is labelled as desirable or undesirable."""

from collections.abc import Callable, Sequence

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hosts.llamafactory.encoder import TemplateEncoder
from vlm_data_plugin.hosts.llamafactory.messages import PLACEHOLDERS
from vlm_data_plugin.hosts.llamafactory.rows import to_columns
from vlm_data_plugin.hosts.pairs import kto_side_name, lendable_answer
from vlm_data_plugin.types import Batch, Columns, Encoded, Features, Row, Tokenized


class KtoEncoder(TemplateEncoder):
    """Encodes a row with its own answer, and with the answer that it borrows to estimate the KL divergence.

    Only the row's own answer counts towards the length limit. The borrowed answer is cut at that limit.
    """

    never_cut = "an answer with a KTO label"
    borrows_answers = True

    def answer_to_lend(self, row: Row) -> str | None:
        return lendable_answer(row, self._check, PLACEHOLDERS.values(), self.limit)

    def _features_of(self, row: Row, media: Columns) -> Features:
        # The host's `preprocess_dataset` would borrow within the single row, and would warn about every row.
        example = {name.removeprefix("_"): value for name, (value,) in to_columns(row, media).items()}
        (answer,) = example.pop("response")
        borrowed = {"role": "assistant", "content": row.borrowed} if row.borrowed else answer
        tokens, labels, kl_tokens, kl_labels, _ = self._dataset_processor._encode_data_example(
            response=[answer, answer], kl_response=[borrowed, borrowed], **example
        )
        features = {"kto_tags": row.fields.get("kto_tag", True), "audios": example["audios"]}
        for prefix, ids, targets in ("", tokens, labels), ("kl_", kl_tokens[: self.limit], kl_labels[: self.limit]):
            features |= {
                f"{prefix}input_ids": ids,
                f"{prefix}attention_mask": [1] * len(ids),
                f"{prefix}labels": targets,
            }
        return features

    def _encoded(self, features: Features, load: Callable[[], Features]) -> Encoded:
        side = Tokenized(features["input_ids"], features["labels"], name=kto_side_name(features["kto_tags"]))
        return Encoded.of_sides([side], side.label_count > 0, load)

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:
        super().verify_row(row, tokens)
        if row.of_kind("audio"):
            raise _not_passed("audio")

    def verify(self, batch: Batch) -> None:
        super().verify(batch)
        if "pixel_values_videos" in batch:
            raise _not_passed("video")


def _not_passed(kind: str) -> BadRow:
    detail = f"LLaMA-Factory's KTO trainer does not pass this model its {kind}. Use `stage: dpo`, or KTO in ms-swift."
    return BadRow(Reason.MEDIA_LOST, detail)
