"""Reads and encodes rows for `--task_type embedding` and `reranker`: a query with positive and negative documents.

Each document is a separate sequence with its own media, and is fitted to the length limit separately. For a reranker,
the query is repeated in front of each document, and no sequence holds the query alone.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from accelerate.utils import gather_object, str_to_bool
from transformers import Trainer

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import count_literal
from vlm_data_plugin.hosts.swift.encoder import TemplateEncoder
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS, PreprocessorReader, check_messages
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.types import Columns, Encoded, Features, Record, Row

TASKS = ("embedding", "reranker")

_SIDES = ("positive", "negative")
_PAIR_LOSSES = ("cosine_similarity", "contrastive", "online_contrastive")
_MEDIA = ("images", "videos", "audios")
_DOCUMENTS = "vlm_stream_documents"  # the field of a row that counts the positive and the negative documents


class RetrievalReader(PreprocessorReader):
    """Reads a record as a row that holds the first sequence, with all further sequences in `Row.others`.

    The first sequence is the query for an embedding model, and the query with the first positive document for a
    reranker.
    """

    def row_of(self, fields: Record, home: str) -> Row:
        documents = {side: _take_documents(fields, side) for side in _SIDES}
        if not documents["positive"]:
            raise BadRow(Reason.NO_LABELS, "the row has no `positive_messages`.")
        is_reranker = self._args.task_type == "reranker"
        if not is_reranker:
            _require_form_of_loss(self._args.loss_type, fields.get("label"), len(documents["negative"]))
            documents["positive"] = documents["positive"][:1]  # ms-swift uses only the first positive document
        sequences = {} if is_reranker else {"query": self.side_of(dict(fields), home)}
        for side in _SIDES:
            for number, document in enumerate(documents[side]):
                name = f"{side}_messages[{number}]"
                try:
                    sequences[name] = self.side_of(_after_query(fields, document) if is_reranker else document, home)
                    _require_filled(sequences[name])
                except BadRow as fault:
                    raise fault.within(name) from None
        first = sequences.pop(next(iter(sequences)))
        counts = {side: len(documents[side]) for side in _SIDES}
        return replace(
            first, others=sequences, fields={**first.fields, "label": fields.get("label"), _DOCUMENTS: counts}
        )


class RetrievalEncoder(TemplateEncoder):
    """Encodes one sequence at a time, and then lets the template combine the sequences of a row."""

    sequences_per_row = 2  # a lower bound, since the number of documents varies
    scores_sequences = True

    def __init__(self, template: Template, frame_cache: FrameCache = NO_FRAME_CACHE) -> None:
        super().__init__(template, frame_cache=frame_cache)
        # The reranker's collator samples documents at random. NumPy's global generator is seeded for each row, so the
        # sample does not depend on which worker loads the row.
        template.random_state = np.random
        Patches.SPLIT_ROW.wrap(_without_missing_features, on=template)

    def join(self, row: Row, features: Mapping[str, Features]) -> Features:
        # The reranker keeps one list per feature, with an item per document. So a document with no image needs a None
        # in the list of images.
        gaps = dict.fromkeys(name for each in features.values() for name in each)
        encoded = [gaps | each for each in features.values()]
        skeleton = {"messages": [{"role": "user", "content": ""}], "label": row.fields["label"]}
        for side, count in row.fields[_DOCUMENTS].items():
            skeleton |= {f"{side}_messages": [[{"role": "user", "content": ""}]] * count} if count else {}
        with (
            blaming_the_row(Reason.REJECTED_BY_TEMPLATE),
            Patches.ENCODE_SEQUENCE.replaced(lambda inputs: encoded.pop(0), on=self._template),
        ):
            return self._template.encode(skeleton, return_length=True)

    def _run_template(self, row: Row, media: Columns) -> Features:
        """Returns the features of one sequence, encoded without the rest of its row."""
        found: list[Features] = []

        def encode_alone(stock: Callable[..., Features], inputs: Any) -> Features:
            found[:] = [self._template._encode_truncated(inputs.chosen)]
            return dict(found[0])

        task = Patches.ENCODE_RERANKER if self._template.task_type == "reranker" else Patches.ENCODE_EMBEDDING
        with task.wrapped(encode_alone, on=self._template):
            super()._run_template(replace(row, fields={}), media)
        return found[0]

    def _encoded(self, row: Row, features: Features, media: Columns) -> Encoded:
        """Returns an encoding without labels, so that fitting shrinks the media and never cuts the text."""
        return Encoded(features["input_ids"], True, lambda: features)


def keep_fillers_out_of_infonce(trainer: Trainer, evaluation: Evaluation) -> None:
    """Keeps a rank that has run out of evaluation rows from adding its filler row to the other ranks' negatives."""

    def compute(stock: Callable[..., Any], loss: object, outputs: Any, labels: Any, **kwargs: Any) -> Any:
        if evaluation.is_running:
            has_rows = evaluation.latest.usable_in_batch() > 0
            if any(gather_object([has_rows])) and not has_rows:
                outputs, labels = {"last_hidden_state": outputs["last_hidden_state"][:0]}, labels[:0]
        return stock(loss, outputs, labels, **kwargs)

    if trainer.args.world_size > 1 and str_to_bool(os.environ.get("INFONCE_USE_BATCH", "true")):
        Patches.EMBEDDING_LOSS.wrap(compute)


def _require_form_of_loss(loss: str | None, label: Any, negatives: int) -> None:
    """Raises BadRow if an embedding loss would misread the row. ms-swift takes a missing label for 1."""
    if loss in _PAIR_LOSSES and negatives:
        detail = f"--loss_type {loss} takes pairs, but the row has `negative_messages`. Use --loss_type infonce."
        raise BadRow(Reason.MALFORMED_RECORD, detail)
    if loss in _PAIR_LOSSES and label is None:
        raise BadRow(Reason.NO_LABELS, f"the row has no `label`, which --loss_type {loss} needs.")
    try:
        number = 1 if label is None else float(label)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise BadRow(Reason.MALFORMED_RECORD, f"the row's `label` is {label!r:.50}, but must be a number.")
    if loss == "infonce" and not number:  # the loss finds the start of each row by its label
        detail = "the row's `label` is 0, but --loss_type infonce needs a matching document. Use a loss for pairs."
        raise BadRow(Reason.MALFORMED_RECORD, detail)


def _require_filled(sequence: Row) -> None:
    """Raises BadRow for an <image> with no file. A reranker's document has the role of an answer, but is input."""
    if count_literal(sequence, PLACEHOLDERS["image"]):
        raise BadRow(Reason.PLACEHOLDER_MISMATCH, "the text has more <image> tags than image files.")


def _without_missing_features(stock: Callable[..., list[Features]], *args: Any, **kwargs: Any) -> list[Features]:
    """Removes the None that marks a missing feature, because a collator fills in a default only for an absent key."""
    return [{name: value for name, value in each.items() if value is not None} for each in stock(*args, **kwargs)]


def _take_documents(fields: Record, side: str) -> list[Record]:
    """Removes the columns of the positive or negative side from `fields`, and returns a record for each document.

    Each column is a list with one item for each document.
    """
    columns = {name: fields.pop(f"{side}_{name}", None) or [] for name in ("messages", *_MEDIA)}
    count = len(columns["messages"])
    for name, values in columns.items():
        if values and (
            len(values) != count or (name == "messages" and not all(isinstance(each, list) for each in values))
        ):
            detail = f"`{side}_{name}` must be a list with one list for each {side} document."
            raise BadRow(Reason.MALFORMED_RECORD, detail)
    documents = [{name: values[number] for name, values in columns.items() if values} for number in range(count)]
    for document in documents:
        with blaming_the_row(Reason.MALFORMED_RECORD):
            check_messages(host.RowPreprocessor._check_messages, document)
    return documents


def _after_query(query: Record, document: Record) -> Record:
    """Returns a record with the query followed by the document. The document's system message replaces the query's."""
    messages = [*query["messages"], *document["messages"]]
    systems = [message for message in messages if message["role"] == "system"]
    joined = {"messages": [*systems[-1:], *(message for message in messages if message["role"] != "system")]}
    return joined | {name: [*(query.get(name) or ()), *_as_list(document.get(name))] for name in _MEDIA}


def _as_list(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [items]
