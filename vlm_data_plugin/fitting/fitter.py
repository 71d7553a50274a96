"""Takes one over-long row through the steps of fitting: its media first, then its text, and last the row itself.

`Fitter.plan` counts with blank media, which is cheap enough to try many versions:

- If all the text fits beside the smallest media, it stays, and the media grows into what is left. Resolution goes
  first because it is the one loss that keeps every word of the row.
- If not, the media is promised up to half of the limit, so that a long text cannot leave the model nothing to see.
  The `Shortener` then drops turns and trims prompts. If that is not enough, the plan is to cut the answer.

`Fitter.confirm` then looks at the host's real encoding of that version. Only the labels can show whether a shorter
text teaches something new, so they decide where an answer ends, and whether the row is skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.fitting.budget import MediaSizes, reserve_half, share_budget
from vlm_data_plugin.fitting.candidates import Floor
from vlm_data_plugin.fitting.coordinates import find_pixel_coordinates
from vlm_data_plugin.fitting.labels import faithful_length
from vlm_data_plugin.fitting.shortening import Shortened, Shortener
from vlm_data_plugin.fitting.text import excerpt
from vlm_data_plugin.fitting.token_counter import TokenCounter, excerpt_size
from vlm_data_plugin.log import logger
from vlm_data_plugin.types import Media, Row, Tokenized

# A template may close a conversation otherwise than it closes a turn within one. No closing has more tokens than this.
_LONGEST_CLOSING = 8


@dataclass(frozen=True)
class Plan:
    """A version of a row that fits as far as blanks can tell, or will once its answer is cut."""

    row: Row
    changes: list[str]  # the reasons for the ledger
    keeps_all_text: bool = False
    cuts_answer: bool = False


class Fitter:
    """Fits one row. `plan` proposes a version, the caller encodes it, and `confirm` judges what the host made of it.

    If that is still too long, the caller may plan again for a lower limit. Both raise OverlongRow when no version is
    both short enough and true to the whole row. Its detail is the second half of a sentence.
    """

    def __init__(self, row: Row, counter: TokenCounter, config: Config, drop_oldest: bool) -> None:
        self._row = row
        self._counter = counter
        self._config = config
        self._drop_oldest = drop_oldest
        self._coordinates = find_pixel_coordinates(row) if row.media and config.coordinates == "auto" else None
        keeps_resolution = bool(self._coordinates) or config.coordinates == "pixels"
        floor = Floor(config.min_image_tokens, scale=1 if keeps_resolution else config.min_image_scale)
        self._sizes: dict[tuple[str, int], MediaSizes] = {}
        for media in row.media:
            # Fewer frames of the same size move no coordinate. The frames of a list may each have their own.
            is_fixed = keeps_resolution and not media.is_video_file
            self._sizes[_key(media)] = MediaSizes(media, row, counter, None if is_fixed else floor)

    def plan(self, limit: int) -> Plan:
        """The least lossy version within `limit` tokens."""
        smallest = replace(self._row, media=tuple(sizes.floor for sizes in self._sizes.values()))
        measured = self._counter.measure(smallest, limit)
        if len(measured.tokens) <= limit:
            plan = self._plan_with_all_text(smallest, spare=limit - len(measured.tokens))
        else:
            plan = self._plan_with_less_text(smallest, limit, sees_labels=measured.labels is not None)
        logger.debug(
            "Plan for a limit of %d tokens: %s; keeps %d of %d messages; answer cut: %s; pixel coordinates: %s",
            limit,
            plan.changes,
            len(plan.row.messages),
            len(self._row.messages),
            plan.cuts_answer,
            self._coordinates,
        )
        return plan

    def confirm(self, plan: Plan, sides: Sequence[Tokenized], limit: int) -> list[int]:
        """The tokens to keep of each side of the encoded plan. They can be over `limit` only if it cuts no answer."""
        if plan.keeps_all_text or sides[0].labels is None:
            return [len(side.tokens) for side in sides]
        wholes = self._counter.sides(self._whole_row_like(plan.row, limit))
        ends = [self._end_of(side, whole, plan, limit) for side, whole in zip(sides, wholes, strict=True)]
        if len(sides) == 2 and sides[0].tokens[: ends[0]] == sides[1].tokens[: ends[1]]:
            self._refuse(f"its two answers do not differ within {limit:,}")
        return ends

    def _plan_with_all_text(self, smallest: Row, spare: int) -> Plan:
        media = self._grown_media(smallest, spare)
        return Plan(replace(smallest, media=media), self._media_changes(media), keeps_all_text=True)

    def _plan_with_less_text(self, smallest: Row, limit: int, sees_labels: bool) -> Plan:
        def token_budget(version: Row) -> int:
            """Its media is measured at the floor, so the tokens that this is to grow by are held back."""
            items = self._sizes_in(version)
            reserved = sum(allocation.cost.tokens for allocation in reserve_half(items, limit))
            return limit - (reserved - _floor_tokens(items))

        shortened = Shortener(self._counter, limit, token_budget, self._drop_oldest, sees_labels).shorten(smallest)
        if shortened.needs_cut and not sees_labels:
            self._refuse(f"trimming its prompts does not bring it within {limit:,}")
        return self._plan_for(shortened, limit)

    def _plan_for(self, shortened: Shortened, limit: int) -> Plan:
        """Gives the media its half of the limit, and whatever more the shortened text leaves."""
        row = shortened.row
        media = tuple(allocation.media for allocation in reserve_half(self._sizes_in(row), limit))
        if shortened.needs_cut:
            row = excerpt(row, excerpt_size(limit))  # what this takes out of an answer lies far beyond the cut
        else:
            spare = limit - len(self._counter.measure(row, limit).tokens)
            media = self._grown_media(row, spare, at_least=media)
        changes = self._media_changes(media)
        if len(row.messages) < len(self._row.messages):
            changes.append(Reason.TURNS_DROPPED)
        if shortened.is_trimmed or shortened.needs_cut:
            changes.append(Reason.TEXT_TRIMMED)
        return Plan(replace(row, media=media), changes, cuts_answer=shortened.needs_cut)

    def _grown_media(self, row: Row, spare: int, at_least: Sequence[Media] = ()) -> tuple[Media, ...]:
        """The media of `row`, which is at its floor, with `spare` more tokens in all. Or `at_least`, if larger."""
        items = self._sizes_in(row)
        grown = share_budget(items, _floor_tokens(items) + spare)
        least_tokens = sum(item.cost(media).tokens for item, media in zip(items, at_least, strict=False))
        if sum(allocation.cost.tokens for allocation in grown) < least_tokens:
            return tuple(at_least)
        return tuple(allocation.media for allocation in grown)

    def _whole_row_like(self, fitted: Row, limit: int) -> Row:
        """The whole conversation with the media of `fitted`, whose size shows in boxes and in learnt prompts.

        An excerpt of a huge one is larger than any that is fitted, so the gaps of the two never agree.
        """
        chosen = {_key(media): media for media in fitted.media}
        media = tuple(sizes.measurable(chosen.get(key, sizes.floor)) for key, sizes in self._sizes.items())
        return excerpt(replace(self._row, media=media), 2 * excerpt_size(limit))

    def _end_of(self, side: Tokenized, whole: Tokenized, plan: Plan, limit: int) -> int:
        """How many tokens of `side` to keep: all, or up to the last label that agrees with `whole` and fits."""
        end = faithful_length(side, whole)
        if end < min(len(side.tokens) - _LONGEST_CLOSING, limit):
            self._refuse(f"a version within {limit:,} would be given other labels than the whole row")
        if plan.cuts_answer:
            end = min(end, limit)
        learnt = [place for place in side.learnt_places() if place < end]
        if not learnt:
            self._refuse(f"no answer starts within {limit:,} once its prompt and any media have their least room")
        if end == len(side.tokens):
            return end
        # Cutting off media tokens would leave features that have no place in the text.
        media_tokens = {item.cost(item.floor).feature_token for item in self._sizes_in(plan.row)}
        if media_tokens.intersection(side.tokens[learnt[-1] :]):
            self._refuse(f"its media does not end within {limit:,}")
        return learnt[-1] + 1

    def _sizes_in(self, row: Row) -> list[MediaSizes]:
        return [self._sizes[_key(media)] for media in row.media]

    def _media_changes(self, media: Sequence[Media]) -> list[str]:
        is_shrunk = any(version is not self._sizes[_key(version)].media for version in media)
        return [Reason.MEDIA_SHRUNK] if is_shrunk else []

    def _refuse(self, why: str) -> NoReturn:
        """Skips the row, and names any option that kept its media from shrinking further."""
        if self._coordinates:
            why += (
                f". Its media keeps its size, since the text holds pixel coordinates such as {self._coordinates} "
                "(option `coordinates`)"
            )
        elif self._row.media and self._config.coordinates == "pixels":
            why += ". Its media keeps its size, since the text holds pixel coordinates (option `coordinates`)"
        elif self._row.media and self._config.min_image_scale:
            scale = self._config.min_image_scale
            why += f". Its media keeps at least {scale:g} of each side (option `min_image_scale`)"
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"{why}.")


def _key(media: Media) -> tuple[str, int]:
    """The same for every version of it."""
    return media.kind, media.number


def _floor_tokens(items: Sequence[MediaSizes]) -> int:
    return sum(item.floor_tokens for item in items)
