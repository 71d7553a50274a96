"""Chooses the text that a row gives up: whole turns first, then the middle of prompts, then the end of an answer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.fitting.text import FEWEST_CHARACTERS, outer_turns, trim
from vlm_data_plugin.fitting.token_counter import TokenCounter, excerpt_size
from vlm_data_plugin.types import Row, is_answer

_STEPS_PER_LIMIT = 128  # how finely the length of prompts is searched
_OUTER_SHARE = 0.8  # of an excerpt; in a huge conversation, the turns between are never considered


class Shortened(NamedTuple):
    """A row with less text, whose media has not been resized."""

    row: Row
    is_trimmed: bool = False  # some message has lost its middle
    needs_cut: bool = False  # it fits only if its tokens are cut


class _Length(NamedTuple):
    tokens: int
    prompt_tokens: int  # all that are not learnt


@dataclass(frozen=True)
class Shortener:
    """Drops turns and trims prompts until a row is within its token budget.

    It never changes the text of a learnt message, since the template would then close it as if it were whole.
    """

    counter: TokenCounter
    limit: int
    token_budget: Callable[[Row], int]  # of a version: the limit, less what is held back for its media to grow
    drop_oldest: bool
    sees_labels: bool  # if not, every answer counts as learnt, and none can be cut

    def shorten(self, row: Row) -> Shortened:
        row = outer_turns(row, int(_OUTER_SHARE * excerpt_size(self.limit)))
        if len(row.turns()) > 1:
            learnt_turns, context_turns = self._turns_by_priority(row)
            with_all_media = self._keep_context_media(row, learnt_turns, context_turns)
            if with_all_media is not None:
                return with_all_media
            row = self._keep_most(row, [*learnt_turns, *context_turns])
            if self._fits(row):
                return Shortened(row)

        # One turn is left.
        learnt = self._learnt_messages(row)
        shortened = self._trim(row, learnt, can_cut_answers=self.sees_labels)
        if shortened.needs_cut and self.sees_labels and not row.rejected:
            rounds = _tool_rounds(row, learnt)
            if len(rounds) > 1:
                return self._trim(self._keep_most(row, rounds), learnt, can_cut_answers=True)
        return shortened

    def _turns_by_priority(self, row: Row) -> tuple[list[range], list[range]]:
        """The learnt turns, and the others that lead up to them. In each list, the last is the first to be dropped.

        Turns after the last learnt one are in neither, since they bear on no label.
        """
        turns, learnt = row.turns(), self._learnt_messages(row)
        is_learnt = {turn: any(learnt[number] for number in turn) for turn in turns}
        if row.rejected or not self.sees_labels or not any(is_learnt.values()):
            is_learnt[turns[-1]] = True  # it holds the question of a pair or of a prediction
        learnt_turns = [turn for turn in turns if is_learnt[turn]]
        last_start = learnt_turns[-1].start
        context_turns = [turn for turn in reversed(turns) if not is_learnt[turn] and turn.start < last_start]
        # With its prompts learnt, a conversation is one long answer, and can lose only its end.
        learns_prompts = any(not is_answer(message) for message in itertools.compress(row.messages, learnt))
        if row.rejected or (self.drop_oldest and not learns_prompts):
            learnt_turns.reverse()
        return learnt_turns, context_turns

    def _learnt_messages(self, row: Row) -> list[bool]:
        """Whether each is learnt. A wrong guess can only lead to a skipped row, since the result is checked."""
        answers = [is_answer(message) for message in row.messages]
        if not self.sees_labels:
            return answers
        learnt = self.counter.learnt_messages(row)
        if learnt and any(learnt):
            return learnt
        last_turn = row.turns()[-1]
        return [answer and number in last_turn for number, answer in enumerate(answers)]

    def _keep_context_media(self, row: Row, learnt_turns: list[range], context_turns: list[range]) -> Shortened | None:
        """An answer may be about any image before it, so unlearnt turns with media are trimmed rather than dropped.

        None if there are no such turns, or if trimming them is not enough.
        """
        with_media = [turn for turn in context_turns if row.has_media_in(turn)]
        if not with_media:
            return None
        needed = _in_order([*learnt_turns, *with_media])
        kept = row.keeping(needed)
        if self._fits(kept):
            others = [turn for turn in context_turns if turn not in with_media]
            return Shortened(self._keep_most(row, [*needed, *others], at_least=len(needed)))
        protected = [True] * row.turns()[0].start  # the system message, if there is one
        for turn in needed:
            protected += [turn not in with_media] * len(turn)
        shortened = self._trim(kept, protected, can_cut_answers=False)
        return None if shortened.needs_cut else shortened

    def _keep_most(self, row: Row, by_priority: Sequence[range], at_least: int = 1) -> Row:
        """With as many of these turns as fit. The first `at_least` are kept even if they do not."""

        def keep(count: int) -> Row:
            return row.keeping(_in_order(by_priority[:count]))

        return keep(last_where(at_least, len(by_priority), lambda count: self._fits(keep(count))))

    def _fits(self, row: Row) -> bool:
        return len(self.counter.measure(row, self.limit).tokens) <= self.token_budget(row)

    def _trim(self, row: Row, protected: Sequence[bool], can_cut_answers: bool) -> Shortened:
        """Trims the messages that are not protected to one cap, so that a short question stays whole beside a document.

        Where answers can be cut instead, prompts keep half of the tokens that they share with them.
        """
        prompts = {number for number in range(len(row.messages)) if not protected[number]}
        longest = max((len(text) for number, text in enumerate(row.texts()) if number in prompts), default=0)
        token_budget = self.token_budget(row)
        # The cap is searched in steps of characters, from the fewest allowed to just over the longest prompt.
        step = self.limit // _STEPS_PER_LIMIT + 1
        highest_cap = min(longest, excerpt_size(self.limit))
        most_steps = max(highest_cap - FEWEST_CHARACTERS, 0) // step + 1

        def trimmed(steps: int) -> Row:
            return trim(row, FEWEST_CHARACTERS + steps * step, prompts)

        @cache
        def length_at(steps: int) -> _Length:
            side = self.counter.measure(trimmed(steps), self.limit)
            return _Length(len(side.tokens), prompt_tokens=len(side.tokens) - len(side.learnt_places()))

        def is_short_enough(steps: int) -> bool:
            length = length_at(steps)
            if length.tokens <= token_budget:
                return True
            # Halfway from the least that the prompts can have to all of the budget.
            return can_cut_answers and length.prompt_tokens <= (length_at(0).prompt_tokens + token_budget) / 2

        steps = most_steps if is_short_enough(most_steps) else last_where(0, most_steps - 1, is_short_enough)
        result = trimmed(steps)
        needs_cut = length_at(steps).tokens > token_budget
        return Shortened(result, is_trimmed=result.texts() != row.texts(), needs_cut=needs_cut)


def _in_order(turns: Sequence[range]) -> list[range]:
    return sorted(turns, key=lambda turn: turn.start)


def _tool_rounds(row: Row, learnt: Sequence[bool]) -> list[range]:
    """Of a row with one turn: a new round starts at each tool result that follows a learnt answer."""
    (turn,) = row.turns()
    messages = row.messages
    starts = [n for n in turn[1:] if learnt[n - 1] and is_answer(messages[n - 1]) and not is_answer(messages[n])]
    return [range(start, stop) for start, stop in itertools.pairwise([turn.start, *starts, turn.stop])]
