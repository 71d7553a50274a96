"""Chooses the text that a row gives up: whole turns first, then the middle of prompts, then the end of an answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.fitting.text import FEWEST_CHARACTERS, outer_turns, trim
from vlm_data_plugin.fitting.token_counter import TokenCounter, excerpt_size
from vlm_data_plugin.types import Row, Tokenized, is_answer

_STEPS_PER_LIMIT = 128  # how finely the length of prompts is searched
_OUTER_SHARE = 0.8  # of an excerpt; in a huge conversation, the turns between are never considered


class Shortened(NamedTuple):
    row: Row
    is_trimmed: bool = False
    is_over: bool = False  # it fits only if its tokens are cut


@dataclass(frozen=True)
class Shortener:
    """It never changes the text of a learnt message, since the template would then close it as if it were whole."""

    counter: TokenCounter
    limit: int
    budget: Callable[[Row], int]  # the tokens that a version may have, once room is kept for its media to grow
    drop_oldest: bool
    sees_labels: bool

    def shorten(self, row: Row) -> Shortened:
        row = outer_turns(row, int(_OUTER_SHARE * excerpt_size(self.limit)))
        if len(row.turns()) > 1:
            learnt_turns, context = self._turns_by_worth(row)
            if with_all_media := self._keep_context_media(row, learnt_turns, context):
                return with_all_media
            row = self._keep_most(row, [*learnt_turns, *context])
            if self._fits(row):
                return Shortened(row)
        learnt = self._learnt(row)
        shortened = self._trim(row, learnt, self.sees_labels)
        if shortened.is_over and self.sees_labels and not row.rejected and len(rounds := _rounds(row, learnt)) > 1:
            row = self._keep_most(row, rounds)
            return self._trim(row, learnt, self.sees_labels)
        return shortened

    def _fits(self, row: Row) -> bool:
        return len(self.counter.measure(row, self.limit).tokens) <= self.budget(row)

    def _keep_most(self, row: Row, by_worth: Sequence[range], least: int = 1) -> Row:
        """The first `least` are kept even if they do not fit."""

        def keep(count: int) -> Row:
            return row.keeping(sorted(by_worth[:count], key=lambda turn: turn.start))

        return keep(last_where(least, len(by_worth), lambda count: self._fits(keep(count))))

    def _learnt(self, row: Row) -> list[bool]:
        """For each message. A guess can only lead to a skipped row, since the result is checked."""
        answers = list(map(is_answer, row.messages))
        if not self.sees_labels:
            return answers
        if (learnt := self.counter.learnt_messages(row)) and any(learnt):
            return learnt
        last_turn = row.turns()[-1]
        return [answer and number in last_turn for number, answer in enumerate(answers)]

    def _keep_context_media(self, row: Row, learnt: list[range], context: list[range]) -> Shortened | None:
        """An answer may be about any image before it, so unlearnt turns with media are trimmed if that is enough."""
        with_media = [turn for turn in context if row.has_media_in(turn)]
        if not with_media:
            return None
        turns = sorted([*learnt, *with_media], key=lambda turn: turn.start)
        if self._fits(row.keeping(turns)):
            others = [turn for turn in context if turn not in with_media]
            return Shortened(self._keep_most(row, [*turns, *others], least=len(turns)))
        protected = [True] * row.turns()[0].start + [turn not in with_media for turn in turns for _ in turn]
        shortened = self._trim(row.keeping(turns), protected, shares_with_answers=False)
        return None if shortened.is_over else shortened

    def _turns_by_worth(self, row: Row) -> tuple[list[range], list[range]]:
        """Those that are learnt, then those that lead up to them, latest first. The rest bear on no label."""
        turns, flags = row.turns(), self._learnt(row)
        is_learnt = {turn: any(flags[number] for number in turn) for turn in turns}
        if row.rejected or not self.sees_labels or not any(is_learnt.values()):
            is_learnt[turns[-1]] = True  # it holds the question of a pair or of a prediction
        learnt = [turn for turn in turns if is_learnt[turn]]
        context = [turn for turn in reversed(turns) if not is_learnt[turn] and turn.start < learnt[-1].start]
        # With its prompts learnt, a conversation is one long answer, and can lose only its end.
        learns_prompts = any(flag and not is_answer(message) for flag, message in zip(flags, row.messages, strict=True))
        drops_oldest = row.rejected or (self.drop_oldest and not learns_prompts)
        return learnt[::-1] if drops_oldest else learnt, context

    def _trim(self, row: Row, protected: Sequence[bool], shares_with_answers: bool) -> Shortened:
        """One cap for all other messages, so that a short question stays whole beside a long document.

        Where answers can be cut instead, prompts keep half of the room that they share with them.
        """
        prompts = {number for number in range(len(row.messages)) if not protected[number]}
        sizes = [len(text) for number, text in enumerate(row.texts()) if number in prompts]
        budget, step = self.budget(row), self.limit // _STEPS_PER_LIMIT + 1
        most_steps = max(min(max(sizes, default=0), excerpt_size(self.limit)) - FEWEST_CHARACTERS, 0) // step + 1

        def trimmed(steps: int) -> Row:
            return trim(row, FEWEST_CHARACTERS + steps * step, prompts)

        @cache
        def lengths(steps: int) -> tuple[int, int]:
            side = self.counter.measure(trimmed(steps), self.limit)
            return len(side.tokens), _unlearnt_tokens(side)

        def is_enough(steps: int) -> bool:
            length, unlearnt = lengths(steps)
            return length <= budget or (shares_with_answers and unlearnt <= (lengths(0)[1] + budget) / 2)

        steps = most_steps if is_enough(most_steps) else last_where(0, most_steps - 1, is_enough)
        result = trimmed(steps)
        return Shortened(result, result.texts() != row.texts(), lengths(steps)[0] > budget)


def _unlearnt_tokens(side: Tokenized) -> int:
    return len(side.tokens) - len(side.learnt_places())


def _rounds(row: Row, learnt: Sequence[bool]) -> list[range]:
    """Of a row with one turn: a new round starts at each tool result that follows a learnt answer."""
    (turn,) = row.turns()
    messages = row.messages
    starts = [n for n in turn[1:] if learnt[n - 1] and is_answer(messages[n - 1]) and not is_answer(messages[n])]
    return list(map(range, [turn.start, *starts], [*starts, turn.stop]))
