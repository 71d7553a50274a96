"""A row's tokens as text, with what is learnt marked and each stretch of media folded."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from vlm_data_plugin.fit.labels import IGNORED_LABEL
from vlm_data_plugin.log import printable

_SHORTEST_FOLD = 4


def render_tokens(tokens: Sequence[int], labels: Sequence[int], tokenizer: Any, in_colour: bool) -> str:
    learnt_as, folded_as = ("\033[32;1m{}\033[0m", "\033[2m{}\033[0m") if in_colour else ("⟦{}⟧", "{}")
    special, text = set(tokenizer.get_added_vocab().values()), ""
    is_learnt = [label != IGNORED_LABEL for label in labels] or [False] * len(tokens)
    for learnt, places in itertools.groupby(range(len(tokens)), is_learnt.__getitem__):
        pieces = []
        for stretch, is_media in _stretches([tokens[place] for place in places], special):
            if is_media:
                pieces.append(folded_as.format(f"[{_decode(stretch[:1], tokenizer)} x {len(stretch):,}]"))
            else:
                pieces.append(_decode(stretch, tokenizer))
        text += learnt_as.format("".join(pieces)) if learnt else "".join(pieces)
    return text


def _stretches(tokens: Sequence[int], special: set[int]) -> Iterator[tuple[list[int], bool]]:
    """Media is a run of one special token, which may go on after a single other, such as a line break."""
    runs = [list(run) for _, run in itertools.groupby(tokens)]
    is_media = [len(run) >= _SHORTEST_FOLD and (run[0] in special or run[0] < 0) for run in runs]
    for i in range(1, len(runs) - 1):
        is_media[i] |= len(runs[i]) == 1 and is_media[i - 1] and runs[i - 1] == runs[i + 1]
    for folded, places in itertools.groupby(range(len(runs)), is_media.__getitem__):
        yield [token for place in places for token in runs[place]], folded


def _decode(tokens: Sequence[int], tokenizer: Any) -> str:
    """ms-swift has negative ids for some media."""
    groups = itertools.groupby(tokens, lambda token: token < 0)
    return printable("".join(str(list(group)) if odd else tokenizer.decode(list(group)) for odd, group in groups))
