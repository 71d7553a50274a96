"""Fits one over-long row to the length limit: shrinks its media, or else keeps a prefix, or else skips the row.

`Fitter.plan` counts tokens with blank images and videos, which is cheap enough to try many versions of the row. The
caller then encodes the chosen version with its real media, and `Fitter.confirm` finds where to cut that encoding.

A prefix is cut from the tokens of the whole conversation, and is never made by leaving messages out. With fewer
messages, the template would treat an earlier turn as the last turn. It might then mask that turn differently, or show
its reasoning differently.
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

# Two excerpts with different gap texts have the same tokens only up to the point where they depart from the whole row.
_OTHER_GAP = "Q"
_MOST_FRAME_DOUBLINGS = 10


@dataclass(frozen=True)
class Plan:
    """A version of a row that fits when counted with blank images and videos, or that will fit once its tokens are cut.

    Attributes:
        row: The version to encode.
        tokens: The expected length, after any cut.
        needs_cut: Whether the encoded tokens have to be cut.
        false_tokens: How many tokens at the end of this version differ from the whole row, because media or text was
            removed there. They are counted from the end because real media may have a few more tokens than a blank
            image or video.
        media_ids: The token ids that occur only in the media. A cut must not remove any such token.
    """

    row: Row
    tokens: int
    needs_cut: bool = False
    false_tokens: int = 0
    media_ids: frozenset[int] = frozenset()


class Fit(NamedTuple):
    """How much of a plan's real encoding to keep, and what to record in the ledger."""

    end: int  # the number of tokens to keep
    changes: list[str]  # the reasons for the ledger
    explanation: str | None  # why the media was not shrunk further, if the row lost text


class Fitter:
    """Fits one row. `plan` proposes a version, the caller encodes that version, and `confirm` checks the encoding.

    If the encoding is still too long, the caller may call `plan` again with a lower limit. Both methods raise
    OverlongRow for a row that has to be skipped. The detail of that error continues a sentence in which the caller
    states the row's length.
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
        """Returns the version of the row that fits in `limit` tokens and loses the least.

        Raises:
            OverlongRow: If no version fits.
        """
        row = self._smallest
        measured = self._counter.measure(row, limit)
        if measured.tokens > limit and (self._encoder.drop_oldest or self._config.overflow == "left"):
            row = self._without_oldest_turns(row, limit)
            measured = self._counter.measure(row, limit)
        if measured.tokens <= limit:
            return self._grow_media(Plan(row, measured.tokens), limit)
        needs = f". Even with its media at the smallest allowed size, the row needs at least {measured.tokens:,} tokens"
        too_long = f"to the limit of {limit:,} tokens{needs if row.media else ''}"
        if self._encoder.never_cut:
            raise self._refusal(f"{self._encoder.never_cut} cannot be cut {too_long}", limit)
        if len(measured.sides) > 1:
            names = " and ".join(side.name for side in measured.sides)
            raise self._refusal(f"its {names} replies cannot be cut {too_long}", limit)
        if measured.sides[0].labels is None:
            raise self._refusal(f"a row without per-token labels cannot be cut {too_long}", limit)
        return self._grow_media(self._plan_prefix(row, measured, limit), limit)

    def confirm(self, plan: Plan, encoded: Encoded, limit: int) -> Fit:
        """Returns how many tokens of the plan's real encoding to keep, and what fitting changed.

        The result can be over `limit` only if the plan needs no cut.

        Raises:
            OverlongRow: If no token in the loss is left within `limit`.
        """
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
            raise self._refusal(_no_answer_within(limit), limit)

        if any(media is not self._sizes[_key(media)].media for media in plan.row.media):
            changes.append(Reason.MEDIA_SHRUNK)
        changes += [Reason.TURNS_DROPPED] * drops_turns + [Reason.ANSWER_CUT] * cuts_answer
        logger.debug("Fitting keeps %d of %d tokens for a limit of %d: %s", end, len(encoded.tokens), limit, changes)
        return Fit(end, changes, self._explain_sizes(plan.row.media) if drops_turns or cuts_answer else None)

    def _grow_media(self, plan: Plan, limit: int) -> Plan:
        """Returns the plan with its media enlarged to use the tokens that the plan leaves free."""
        tokens = self._tokens_of(plan.row.media)
        media = share_budget(self._sizes_in(plan.row), tokens + limit - plan.tokens)
        if plan.needs_cut and self._tokens_of(media) <= tokens:
            return plan
        return replace(plan, row=replace(plan.row, media=media), tokens=plan.tokens + self._tokens_of(media) - tokens)

    def _without_oldest_turns(self, row: Row, limit: int) -> Row:
        """Returns the row without as many of its oldest text-only turns as leaves half of the limit for the media.

        The last turn is never dropped.
        """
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
        """Returns a plan that cuts the row, and that keeps the media of as many messages as possible.

        A message's media is kept only if a label follows that media within the limit.
        """
        if _first_label(measured.sides[0]) >= limit:
            smallest_media = " with its media at the smallest allowed size" if smallest.media else ""
            needs = f". The prompt alone needs {_first_label(measured.sides[0]):,} tokens{smallest_media}"
            raise self._refusal(_no_answer_within(limit) + (needs if measured.row is smallest else ""), limit)
        whole = measured.row
        starts = [number for number in range(len(whole.messages)) if whole.has_media_in(range(number, number + 1))]
        starts.append(len(whole.messages))
        text = self._side_of(whole.without_media_from(0, GAP)) if whole.media else measured.sides[0]
        prompt_tokens = _first_label(text)
        added_ids = (sizes.cost(sizes.floor).token_ids for sizes in self._sizes_in(whole))
        media_ids = frozenset[int]().union(*added_ids).difference(text.tokens)

        @cache
        def version(count: int) -> tuple[Row, Tokenized]:
            """Returns the row with media in only the first `count` messages that have media, and the row's tokens."""
            row = whole.without_media_from(starts[count], GAP)
            row = replace(row, media=reserve_half(self._sizes_in(row), limit, prompt_tokens))
            return row, self._side_of(row) if count else text

        most = (
            bisect_left(
                range(len(starts)), True, lo=1, key=lambda count: _find_end(version(count)[1], media_ids, limit) <= 0
            )
            - 1
        )
        # Keep less media if the first label after the last kept media also comes after media that was dropped.
        for count in range(most, -1, -1):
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
        raise self._refusal(f"{_no_answer_within(limit)}. All the media before an answer has to fit too", limit)

    def _side_of(self, row: Row) -> Tokenized:
        return self._counter.sides(row)[0]

    def _sizes_in(self, row: Row) -> list[MediaSizes]:
        return [self._sizes[_key(media)] for media in row.media]

    def _tokens_of(self, versions: Iterable[Media]) -> int:
        return sum(self._sizes[_key(version)].cost(version).tokens for version in versions)

    def _refusal(self, why: str, limit: int) -> OverlongRow:
        """Returns the error that skips the row. Its message is `why`, followed by the settings that keep the row."""
        sentences = [
            f"{why}.",
            self._explain_sizes(self._smallest.media),
            "Raise the length limit to keep the row.",
            self._suggest_frame_limit(limit),
        ]
        return OverlongRow(Reason.CANNOT_BE_FITTED, " ".join(filter(None, sentences)))

    def _explain_sizes(self, versions: Sequence[Media]) -> str | None:
        """Returns a message that says why any of `versions` cannot shrink further, and names the option to change.

        Returns None if no option keeps any version from shrinking.
        """
        pairs = ((self._sizes[_key(version)], version) for version in versions)
        if not any(sizes.is_held and sizes.cost(version).tokens <= sizes.floor_tokens for sizes, version in pairs):
            return None
        if self._coordinates:
            return (
                f"The row's media is not shrunk, since the row holds pixel coordinates such as {self._coordinates}. "
                "If these numbers are not pixel coordinates, set the option `coordinates` to relative."
            )
        if self._config.coordinates == "pixels":
            return (
                "The row's media is not shrunk, since the option `coordinates` is set to pixels. "
                "If the text has no pixel coordinates, set that option to relative."
            )
        if self._config.min_image_scale == "auto":
            return (
                "The row's media is not shrunk further, since it shows print that would blur at a smaller size. "
                "If that printed text does not have to stay readable, set the option `min_image_scale` to 0."
            )
        return (
            f"The row's media is not shrunk further, since it must keep at least {self._config.min_image_scale:g} of "
            "each side. To allow smaller sizes, lower the option `min_image_scale`."
        )

    def _suggest_frame_limit(self, limit: int) -> str | None:
        """Returns a sentence that names the highest frame limit of the host at which the whole row fits, or None."""
        setting = self._encoder.frame_limit_setting
        if not setting or not any(media.is_video_file for media in self._row.media):
            return None

        def fits(pairs: int) -> bool:
            try:
                with self._encoder.showing_at_most(2 * pairs):
                    return self._counter.measure(self._smallest, limit).tokens <= limit
            except BadRow:
                return False

        # Double the count before bisecting, so that no measurement has more than twice as many frames as fit.
        too_many = next((2**power for power in range(_MOST_FRAME_DOUBLINGS) if not fits(2**power)), 1)
        pairs = bisect_left(range(too_many), True, lo=too_many // 2 + 1, key=lambda count: not fits(count)) - 1
        return f"Setting {setting} to {2 * pairs} would keep it, with fewer frames." if pairs else None


def _no_answer_within(limit: int) -> str:
    return f"no answer starts within {limit:,} tokens, which is the limit"


def _key(media: Media) -> tuple[str, int]:
    """Returns a key that is the same for all versions of one image, video or audio file."""
    return media.kind, media.number


def _find_end(side: Tokenized, media_ids: frozenset[int], limit: int) -> int:
    """Returns the length of the longest prefix within `limit` that has all the media and ends on a label, or 0."""
    last = max((position for position in side.labelled_positions() if position < limit), default=None)
    # Cutting off media tokens would leave media features with no matching tokens in the text.
    return 0 if last is None or media_ids.intersection(side.tokens[last + 1 :]) else last + 1


def _first_label(side: Tokenized) -> int:
    """Returns the position of the first token in the loss, or the length of the sequence if all tokens are masked."""
    return next(side.labelled_positions(), len(side.tokens))


def _common_prefix_length(one: Tokenized, other: Tokenized) -> int:
    """Returns the length of the prefix in which two sequences have the same tokens and the same loss weights."""
    for position, (token, other_token) in enumerate(zip(one.tokens, other.tokens, strict=False)):
        if token != other_token or one.weight(position) != other.weight(position):
            return position
    return min(len(one.tokens), len(other.tokens))
