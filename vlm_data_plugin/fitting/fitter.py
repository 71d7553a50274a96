"""The order of sacrifice: resolution first, then text, and last the row itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.fitting.budget import Claim, keep_half, share_budget
from vlm_data_plugin.fitting.candidates import Floor
from vlm_data_plugin.fitting.coordinates import find_pixel_coordinates
from vlm_data_plugin.fitting.labels import faithful_length
from vlm_data_plugin.fitting.shortening import Shortened, Shortener
from vlm_data_plugin.fitting.text import excerpt
from vlm_data_plugin.fitting.token_counter import TokenCounter, excerpt_size
from vlm_data_plugin.types import Media, Row, Tokenized

# A template may close a conversation otherwise than it closes a turn within one. No closing is longer than this.
_LONGEST_CLOSING = 8


@dataclass(frozen=True)
class Plan:
    """A version of a row that fits as far as blanks can tell."""

    row: Row
    changes: list[str]
    keeps_all_text: bool = False
    cuts_answer: bool = False


class Fitter:
    """Fits one row. `plan` proposes a version, the caller encodes it, and `confirm` judges what the host made of it.

    Both raise OverlongRow when no version is both short enough and true to the whole row. Its detail is the second
    half of a sentence.
    """

    def __init__(self, row: Row, counter: TokenCounter, config: Config, drop_oldest: bool) -> None:
        self._row = row
        self._counter = counter
        self._config = config
        self._drop_oldest = drop_oldest
        self._coordinates = find_pixel_coordinates(row) if row.media and config.coordinates == "auto" else None
        is_pinned = bool(self._coordinates) or config.coordinates == "pixels"
        floor = Floor(config.min_image_tokens, 1 if is_pinned else config.min_image_scale)
        # Fewer frames of the same size move no coordinate. The frames of a list may each have their own.
        self._claims = {
            _key(media): Claim(media, row, counter, None if is_pinned and not media.is_video_file else floor)
            for media in row.media
        }

    def plan(self, limit: int) -> Plan:
        smallest = replace(self._row, media=tuple(claim.floor for claim in self._claims.values()))
        measured = self._counter.measure(smallest, limit)
        if len(measured.tokens) <= limit:
            media = self._grown(smallest, limit - len(measured.tokens))
            return Plan(replace(smallest, media=media), self._media_changes(media), keeps_all_text=True)

        def budget(row: Row) -> int:
            claims = self._claims_of(row)
            return limit - sum(share.cost.tokens for share in keep_half(claims, limit)) + _floor_tokens(claims)

        sees_labels = measured.labels is not None
        shortened = Shortener(self._counter, limit, budget, self._drop_oldest, sees_labels).shorten(smallest)
        if shortened.is_over and not sees_labels:
            self._refuse(f"trimming its prompts does not bring it within {limit:,}")
        return self._plan_for(shortened, limit)

    def confirm(self, plan: Plan, sides: Sequence[Tokenized], limit: int) -> list[int]:
        """The tokens to keep of each side. They can be over `limit` only if the plan cuts no answer."""
        if plan.keeps_all_text or sides[0].labels is None:
            return [len(side.tokens) for side in sides]
        wholes = self._counter.sides(self._whole_beside(plan.row, limit))
        ends = [self._end_of(side, whole, plan, limit) for side, whole in zip(sides, wholes, strict=True)]
        if len(sides) == 2 and sides[0].tokens[: ends[0]] == sides[1].tokens[: ends[1]]:
            self._refuse(f"its two answers do not differ within {limit:,}")
        return ends

    def _plan_for(self, shortened: Shortened, limit: int) -> Plan:
        row = shortened.row
        shares = keep_half(self._claims_of(row), limit)
        media = tuple(share.media for share in shares)
        if shortened.is_over:
            row = excerpt(row, excerpt_size(limit))  # what this takes out of an answer lies far beyond the cut
        else:
            spare = limit - len(self._counter.measure(row, limit).tokens)
            media = self._grown(row, spare, at_least=media)
        changes = self._media_changes(media)
        if len(row.messages) < len(self._row.messages):
            changes.append(Reason.TURNS_DROPPED)
        if shortened.is_trimmed or shortened.is_over:
            changes.append(Reason.TEXT_TRIMMED)
        return Plan(replace(row, media=media), changes, cuts_answer=shortened.is_over)

    def _grown(self, row: Row, spare: int, at_least: Sequence[Media] = ()) -> tuple[Media, ...]:
        """The media of `row`, which is at its floor, with `spare` more tokens between them."""
        claims = self._claims_of(row)
        shares = share_budget(claims, _floor_tokens(claims) + spare)
        least = sum(claim.cost(media).tokens for claim, media in zip(claims, at_least, strict=False))
        is_larger = sum(share.cost.tokens for share in shares) >= least
        return tuple(share.media for share in shares) if is_larger else tuple(at_least)

    def _whole_beside(self, fitted: Row, limit: int) -> Row:
        """The whole conversation with the media of `fitted`, whose size shows in boxes and in learnt prompts.

        An excerpt of a huge one is larger than any that is fitted, so the gaps of the two never agree.
        """
        chosen = {_key(media): media for media in fitted.media}
        media = tuple(claim.stand_in(chosen.get(key, claim.floor)) for key, claim in self._claims.items())
        return excerpt(replace(self._row, media=media), 2 * excerpt_size(limit))

    def _end_of(self, side: Tokenized, whole: Tokenized, plan: Plan, limit: int) -> int:
        end = faithful_length(side, whole)
        if end < min(len(side.tokens) - _LONGEST_CLOSING, limit):
            self._refuse(f"a version within {limit:,} would be given other labels than the whole row")
        end = min(end, limit) if plan.cuts_answer else end
        if not (learnt := [place for place in side.learnt_places() if place < end]):
            self._refuse(f"no answer starts within {limit:,} once its prompt and any media have their least room")
        if end == len(side.tokens):
            return end
        features = {claim.cost(claim.floor).feature_token for claim in self._claims_of(plan.row)}
        if features.intersection(side.tokens[learnt[-1] :]):
            self._refuse(f"its media does not end within {limit:,}")
        return learnt[-1] + 1

    def _claims_of(self, row: Row) -> list[Claim]:
        return [self._claims[_key(media)] for media in row.media]

    def _media_changes(self, media: Sequence[Media]) -> list[str]:
        return [Reason.MEDIA_SHRUNK] if any(item is not self._claims[_key(item)].media for item in media) else []

    def _refuse(self, why: str) -> NoReturn:
        if self._coordinates:
            why += (
                f". Its media keeps its size, since the text holds pixel coordinates such as {self._coordinates} "
                "(option `coordinates`)"
            )
        elif self._row.media and self._config.coordinates == "pixels":
            why += ". Its media keeps its size, since the text holds pixel coordinates (option `coordinates`)"
        elif self._row.media and (scale := self._config.min_image_scale):
            why += f". Its media keeps at least {scale:g} of each side (option `min_image_scale`)"
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"{why}.")


def _key(media: Media) -> tuple[str, int]:
    return media.kind, media.number


def _floor_tokens(claims: Sequence[Claim]) -> int:
    return sum(claim.floor_tokens for claim in claims)
