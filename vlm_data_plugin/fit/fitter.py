"""The order of sacrifice: resolution first, then whole turns, then text, and last the row itself."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.fit.room import Claim, share_room
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.fit.ruler import Ruler
from vlm_data_plugin.fit.search import last_where
from vlm_data_plugin.fit.text import holds_pixel_coordinates, trim


class Fitted(NamedTuple):
    row: Row
    changes: list[str]


@dataclass(frozen=True)
class Fitter:
    ruler: Ruler
    config: Config
    drop_oldest: bool = False

    def fit(self, row: Row, limit: int) -> Fitted:
        """A version within `limit` as far as blanks can tell. The caller confirms it on the real media."""
        pinned = self._is_pinned(row)
        min_features = None if pinned else self.config.min_image_tokens
        claims = {(media.kind, media.number): Claim(media, row, self.ruler, min_features) for media in row.media}
        smallest = replace(row, media=tuple(claim.floor for claim in claims.values()))

        changes = []
        if self.ruler.length(smallest) > limit and len(row.turns()) > 1:
            smallest = self._drop_turns(smallest, limit)
            changes.append("turns dropped")
        if self.ruler.length(smallest) > limit:
            smallest = self._trim_text(smallest, limit)
            changes.append("text trimmed")
            if row.rejected and smallest.messages[-len(row.rejected) :] == smallest.rejected:
                raise OverlongRow("cannot be fitted", f"its two answers do not differ within {limit:,} tokens.")
        if (length := self.ruler.length(smallest)) > limit:
            why = " Its media keeps its size, since the text holds pixel coordinates (option `coordinates`)." * pinned
            raise OverlongRow("cannot be fitted", f"its smallest version has {length:,} tokens, over {limit:,}.{why}")

        kept = [claims[media.kind, media.number] for media in smallest.media]
        media = tuple(share_room(kept, limit - length + sum(claim.floor_tokens for claim in kept)))
        shrunk = ["media shrunk"] if any(item.target for item in media) else []
        return Fitted(replace(smallest, media=media), shrunk + changes)

    def _is_pinned(self, row: Row) -> bool:
        if self.config.coordinates == "auto":
            return bool(row.media) and holds_pixel_coordinates(row)
        return self.config.coordinates == "pixels"

    def _drop_turns(self, row: Row, limit: int) -> Row:
        turns = row.turns()

        def keep(count: int) -> Row:
            return row.keeping(turns[-count:] if self.drop_oldest or row.rejected else turns[:count])

        return keep(last_where(1, len(turns) - 1, lambda count: self.ruler.length(keep(count)) <= limit))

    def _trim_text(self, row: Row, limit: int) -> Row:
        """One cap for all messages, so that a short question or answer stays whole."""

        def cut(characters: int) -> Row:
            return trim(row, characters, keep_end_of_prompts=self.drop_oldest)

        return cut(last_where(1, max(map(len, row.all_texts())), lambda cap: self.ruler.length(cut(cap)) <= limit))
