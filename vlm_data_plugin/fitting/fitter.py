"""Applies the rule of fitting to one over-long row: shrink its media, or else keep a prefix of it, or else skip it.

`Fitter.plan` counts with blank media, which is cheap enough to try many versions. The caller encodes the version that
it chose, and `Fitter.confirm` finds where that real encoding ends.

A prefix is cut from the tokens of the whole conversation, and never made by leaving messages out. A template that was
given fewer messages would take another turn for the last one, and might label it or show its reasoning differently.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, OverlongRow, Reason
from vlm_data_plugin.fitting.budget import MediaSizes, reserve_half, share_budget
from vlm_data_plugin.fitting.coordinates import find_pixel_coordinates
from vlm_data_plugin.fitting.excerpts import GAP, excerpt, excerpt_size
from vlm_data_plugin.fitting.token_counter import Measurement, TokenCounter
from vlm_data_plugin.log import logger
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import Encoded, Media, Row, Tokenized

_OTHER_GAP = "Q"  # two excerpts with different gaps agree only as far as both are true to the whole row
_MOST_FRAME_DOUBLINGS = 10


@dataclass(frozen=True)
class Plan:
    """A version of a row that fits as far as blanks can tell, or that will fit once its tokens are cut."""

    row: Row
    tokens: int  # that it is expected to have in the end
    needs_cut: bool = False
    # The tokens at its end that the whole row does not have, since media or text was taken out there. They are counted
    # from the end because real media may have a few more tokens than its blank.
    false_tokens: int = 0
    media_ids: frozenset[int] = frozenset()  # the token ids that only its media has, which no cut may remove


class Fit(NamedTuple):
    """What is kept of the real encoding of a plan."""

    end: int  # the number of tokens
    changes: list[str]  # the reasons for the ledger
    explanation: str | None  # why text was lost while the media could have had fewer tokens


class Fitter:
    """Fits one row. `plan` proposes a version, the caller encodes it, and `confirm` judges what the host made of it.

    If that is still too long, the caller may plan again for a lower limit. Both methods raise OverlongRow for a row
    that has to be skipped. The detail of that error is the second half of a sentence.
    """

    def __init__(self, row: Row, encoder: Encoder, counter: TokenCounter, config: Config) -> None:
        self._row = row
        self._encoder = encoder
        self._counter = counter
        self._config = config
        self._coordinates = None
        if config.coordinates == "auto" and any(media.shape for media in row.media):
            self._coordinates = find_pixel_coordinates(row, encoder.grounds_in_pixels)
        keeps_size = bool(self._coordinates) or config.coordinates == "pixels"
        self._sizes = {_key(media): MediaSizes(media, row, counter, config, keeps_size) for media in row.media}
        self._smallest = replace(row, media=tuple(sizes.floor for sizes in self._sizes.values()))

    def plan(self, limit: int) -> Plan:
        """Returns the version within `limit` tokens that loses the least."""
        row = self._smallest
        measured = self._counter.measure(row, limit)
        if measured.tokens > limit and (self._encoder.drop_oldest or self._config.overflow == "left"):
            row = self._without_oldest_turns(row, limit)
            measured = self._counter.measure(row, limit)
        if measured.tokens <= limit:
            return self._grow_media(Plan(row, measured.tokens), limit)
        if len(measured.sides) > 1:
            names = " and ".join(side.name for side in measured.sides)
            raise self._refusal(f"it does not fit in {limit:,} tokens, and its {names} replies cannot be cut", limit)
        if measured.sides[0].labels is None:
            raise self._refusal(
                f"it does not fit in {limit:,} with all its text, and only a labelled answer may be cut", limit
            )
        return self._grow_media(self._plan_prefix(row, measured, limit), limit)

    def confirm(self, plan: Plan, encoded: Encoded, limit: int) -> Fit:
        """Returns what to keep of the encoded plan. That can be over `limit` only if the plan needs no cut."""
        end, changes = len(encoded.tokens), []
        drops_turns = len(plan.row.messages) < len(self._row.messages)
        cuts_answer = False
        if plan.needs_cut:
            (side,) = encoded.tokenized()
            end = _find_end(side, plan.media_ids, min(end - plan.false_tokens, limit))
            later = [position for position in side.labelled_positions() if position >= end]
            cuts_answer = end in later[:1]
            drops_turns = drops_turns or not cuts_answer or later[-1] - end >= len(later)
        if not end or (drops_turns and not encoded.has_labels):
            raise self._refusal(f"no answer starts within {limit:,}", limit)

        if any(media is not self._sizes[_key(media)].media for media in plan.row.media):
            changes.append(Reason.MEDIA_SHRUNK)
        changes += [Reason.TURNS_DROPPED] * drops_turns + [Reason.ANSWER_CUT] * cuts_answer
        logger.debug("Fitting keeps %d of %d tokens for a limit of %d: %s", end, len(encoded.tokens), limit, changes)
        return Fit(end, changes, self._explain_sizes(plan.row.media) if drops_turns or cuts_answer else None)

    def _grow_media(self, plan: Plan, limit: int) -> Plan:
        """Gives the media of a plan the tokens that the plan leaves unused."""
        tokens = self._tokens_of(plan.row.media)
        media = share_budget(self._sizes_in(plan.row), tokens + limit - plan.tokens)
        if plan.needs_cut and self._tokens_of(media) <= tokens:
            return plan
        return replace(plan, row=replace(plan.row, media=media), tokens=plan.tokens + self._tokens_of(media) - tokens)

    def _without_oldest_turns(self, row: Row, limit: int) -> Row:
        """Drops turns that hold no media until the text leaves the media half of the limit. The last turn stays."""
        turns = row.turns()
        droppable = [turn for turn in turns[:-1] if not row.has_media_in(turn)]
        growth = self._tokens_of(reserve_half(self._sizes_in(row), limit)) - self._tokens_of(row.media)

        def without(count: int) -> Row:
            dropped = set(droppable[:count])
            return row.keeping([turn for turn in turns if turn not in dropped])

        def fits(count: int) -> bool:
            shorter = without(count)
            is_huge = shorter.characters() > excerpt_size(limit)
            return not is_huge and self._counter.measure(shorter, limit).tokens + growth <= limit

        return without(bisect_left(range(len(droppable)), True, lo=1, key=fits))

    def _plan_prefix(self, smallest: Row, measured: Measurement, limit: int) -> Plan:
        """Keeps the media of as many messages as have a label after them within the limit."""
        if _first_label(measured.sides[0]) >= limit:
            smallest_media = " with its media at the smallest allowed size" if smallest.media else ""
            needs = f": the prompt needs {_first_label(measured.sides[0]):,} tokens{smallest_media}"
            raise self._refusal(f"no answer starts within {limit:,}{needs if measured.row is smallest else ''}", limit)
        whole = measured.row
        starts = [number for number in range(len(whole.messages)) if whole.has_media_in(range(number, number + 1))]
        starts.append(len(whole.messages))
        text = self._side_of(whole.without_media_from(0, GAP)) if whole.media else measured.sides[0]
        prompt_tokens = _first_label(text)
        added_ids = (sizes.cost(sizes.floor).token_ids for sizes in self._sizes_in(whole))
        media_ids = frozenset[int]().union(*added_ids).difference(text.tokens)

        @cache
        def version(count: int) -> tuple[Row, Tokenized]:
            """Returns the row with the media of only its first `count` messages that have any, and its tokens."""
            row = whole.without_media_from(starts[count], GAP)
            row = replace(row, media=reserve_half(self._sizes_in(row), limit, prompt_tokens))
            return row, self._side_of(row) if count else text

        most = (
            bisect_left(
                range(len(starts)), True, lo=1, key=lambda count: _find_end(version(count)[1], media_ids, limit) <= 0
            )
            - 1
        )
        for count in range(most, -1, -1):  # fewer, if the label after the last media comes after dropped media too
            row, side = version(count)
            true_tokens = len(side.tokens)
            if whole is not smallest or len(row.media) < len(whole.media):
                chosen = {_key(media): media for media in (*smallest.media, *row.media)}
                reference = excerpt(replace(smallest, media=tuple(chosen.values())), measured.characters, _OTHER_GAP)
                true_tokens = _common_prefix_length(side, self._side_of(reference))
            end = _find_end(side, media_ids, min(true_tokens, limit))
            if end:
                return Plan(row, end, needs_cut=True, false_tokens=len(side.tokens) - true_tokens, media_ids=media_ids)
            if _first_label(side) >= true_tokens:
                break
        raise self._refusal(f"no answer starts within {limit:,} with all the media that comes before it", limit)

    def _side_of(self, row: Row) -> Tokenized:
        return self._counter.sides(row)[0]

    def _sizes_in(self, row: Row) -> list[MediaSizes]:
        return [self._sizes[_key(media)] for media in row.media]

    def _tokens_of(self, versions: Iterable[Media]) -> int:
        return sum(self._sizes[_key(version)].cost(version).tokens for version in versions)

    def _refusal(self, why: str, limit: int) -> OverlongRow:
        """Returns the error that skips the row, and that names the settings that would keep it."""
        sentences = [f"{why}.", self._explain_sizes(self._smallest.media), self._suggest_frame_limit(limit)]
        return OverlongRow(Reason.CANNOT_BE_FITTED, " ".join(filter(None, sentences)))

    def _explain_sizes(self, versions: Sequence[Media]) -> str | None:
        """Returns a sentence on what keeps any of these versions from being smaller, with the option behind that."""
        pairs = ((self._sizes[_key(version)], version) for version in versions)
        if not any(sizes.is_held and sizes.cost(version).tokens <= sizes.floor_tokens for sizes, version in pairs):
            return None
        if self._coordinates:
            return (
                f"Its media keeps its size, since the text holds pixel coordinates such as {self._coordinates}. "
                "If those are no pixels, set the option `coordinates` to relative."
            )
        if self._config.coordinates == "pixels":
            return "Its media keeps its size, since the option `coordinates` says that the text holds pixels."
        if self._config.min_image_scale == "auto":
            return "Its media shows print that would blur at a smaller size. To allow that, set `min_image_scale` to 0."
        return f"Its media keeps at least {self._config.min_image_scale:g} of each side (option `min_image_scale`)."

    def _suggest_frame_limit(self, limit: int) -> str | None:
        """Returns a sentence with the highest value of the host's frame limit at which the whole row can be fitted."""
        setting = self._encoder.frame_limit_setting
        if not setting or not any(media.is_video_file for media in self._row.media):
            return None

        def fits(pairs: int) -> bool:
            try:
                with self._encoder.showing_at_most(2 * pairs):
                    return self._counter.measure(self._smallest, limit).tokens <= limit
            except BadRow:
                return False

        # Doubling comes first, so that no more than twice the frames that fit are ever measured.
        too_many = next((2**power for power in range(_MOST_FRAME_DOUBLINGS) if not fits(2**power)), 1)
        pairs = bisect_left(range(too_many), True, lo=too_many // 2 + 1, key=lambda count: not fits(count)) - 1
        return f"Setting {setting} to {2 * pairs} would keep it, with fewer frames." if pairs else None


def _key(media: Media) -> tuple[str, int]:
    """The same for every version of it."""
    return media.kind, media.number


def _find_end(side: Tokenized, media_ids: frozenset[int], limit: int) -> int:
    """Returns the length of the longest prefix within `limit` that has all the media and ends on a label, or 0."""
    last = max((position for position in side.labelled_positions() if position < limit), default=None)
    # Cutting off media tokens would leave features that have no place in the text.
    return 0 if last is None or media_ids.intersection(side.tokens[last + 1 :]) else last + 1


def _first_label(side: Tokenized) -> int:
    """Returns the position of the first label, or the length if there is none."""
    return next(side.labelled_positions(), len(side.tokens))


def _common_prefix_length(one: Tokenized, other: Tokenized) -> int:
    """Returns how far two sequences have the same tokens with the same weights in the loss."""
    for position, (token, other_token) in enumerate(zip(one.tokens, other.tokens, strict=False)):
        if token != other_token or one.weight(position) != other.weight(position):
            return position
    return min(len(one.tokens), len(other.tokens))
