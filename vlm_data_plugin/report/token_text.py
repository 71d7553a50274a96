"""Tokens as text, with what is learnt marked and each stretch of media folded into its length."""

import itertools
from collections.abc import Iterator, Sequence

from vlm_data_plugin.log import printable
from vlm_data_plugin.report.tokenizer import Tokenizer
from vlm_data_plugin.types import IGNORED_LABEL

_SHORTEST_FOLD = 4
_GREEN = "\033[32;1m{}\033[0m"
_DIM = "\033[2m{}\033[0m"


def render_tokens(tokens: Sequence[int], labels: Sequence[int], tokenizer: Tokenizer, in_colour: bool) -> str:
    """Nothing is marked as learnt unless there is one label for each token."""
    learnt_style = _GREEN if in_colour else "⟦{}⟧"
    folded_style = _DIM if in_colour else "{}"
    special = set(tokenizer.get_added_vocab().values())
    if len(labels) != len(tokens):
        labels = [IGNORED_LABEL] * len(tokens)

    spans = []
    for is_learnt, places in itertools.groupby(range(len(tokens)), lambda place: labels[place] != IGNORED_LABEL):
        text = ""
        for stretch, is_media in _stretches([tokens[place] for place in places], special):
            if is_media:
                text += folded_style.format(f"[{_decode(stretch[:1], tokenizer)} x {len(stretch):,}]")
            else:
                text += _decode(stretch, tokenizer)
        spans.append(learnt_style.format(text) if is_learnt else text)
    return "".join(spans)


def _stretches(tokens: Sequence[int], special: set[int]) -> Iterator[tuple[list[int], bool]]:
    """The tokens in stretches, each with whether it is media.

    Media is a run of one special token, which may go on after a single other, such as a line break.
    """
    runs = [list(run) for _, run in itertools.groupby(tokens)]
    is_media = [len(run) >= _SHORTEST_FOLD and (run[0] in special or run[0] < 0) for run in runs]
    for i in range(1, len(runs) - 1):
        if len(runs[i]) == 1 and is_media[i - 1] and runs[i - 1] == runs[i + 1]:
            is_media[i] = True
    for is_folded, numbers in itertools.groupby(range(len(runs)), lambda number: is_media[number]):
        yield [token for number in numbers for token in runs[number]], is_folded


def _decode(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """ms-swift has negative ids for some media, which are shown as numbers."""
    pieces = []
    for is_negative, run in itertools.groupby(tokens, lambda token: token < 0):
        ids = list(run)
        pieces.append(str(ids) if is_negative else tokenizer.decode(ids))
    return printable("".join(pieces))
