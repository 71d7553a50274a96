"""Compares the faster decoding methods with the host's own decoding, on real rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vlm_data_plugin.errors import Outage
from vlm_data_plugin.media.video_writer import beginning_of
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.matching import mismatches
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import Batch, Collate, Decoding, Kind, Media, Row
from vlm_data_plugin.workers.task import Progress

_POSITIONS_SEARCHED = 64
_ROWS_OF_EACH_COMPONENT = 8
_MOST_SECONDS, _MOST_FRAMES = 3, 4  # of a video file and of a list of frames. The host may decode every frame.


class DecodingChoice(NamedTuple):
    """The fastest decoding that matched the host."""

    decoding: Decoding
    untried_kinds: frozenset[Kind]  # the kinds of media for which no test row was found
    mismatch: str | None  # the message that says why the requested decoding was rejected


@dataclass(frozen=True)
class DecodingCheck:
    """The pool's work that takes the requested decoding and returns a `DecodingChoice`.

    It tests one row for each kind of media that has a faster decoding method.
    """

    dataset: LazyDataset
    collate: Collate

    def __call__(self, wanted: Decoding, progress: Progress) -> DecodingChoice:
        candidates: list[Decoding] = ["fast", "exact"] if wanted == "fast" else ["exact"]
        untried = frozenset(self.dataset.encoder.faster_kinds)
        mismatch = None
        for attempt_id, row in enumerate(self._rows_to_search()):
            try:
                progress.begin(attempt_id)
                kinds = untried & {media.kind for media in self.dataset.components[row.component].row(row.row).media}
                if not kinds:
                    continue
                expected = self._batch(row, "host", progress)
            except Outage:
                raise
            except Exception:  # a bad row is handled later, when the run reaches it
                continue
            while candidates and not self._matches(row, candidates[0], expected, progress):
                mismatch = f"Decoding with `{candidates.pop(0)}` does not match the host on {self.dataset.locate(row)}."
            untried -= kinds
            if not untried or not candidates:
                break
        return DecodingChoice(candidates[0] if candidates else "host", untried, mismatch)

    def _rows_to_search(self) -> list[RowId]:
        """Returns the first rows of the run, and then the first rows of each component.

        Each component is searched because a rarely drawn component may hold all the videos.
        """
        sampler = self.dataset.sampler
        rows = [sampler.row_at(0, position) for position in range(min(len(sampler), _POSITIONS_SEARCHED))]
        for source, cursor in enumerate(sampler.stage.cursors):
            rows += [sampler.nth_row(source, index) for index in range(min(cursor.rows, _ROWS_OF_EACH_COMPONENT))]
        return list(dict.fromkeys(rows))

    def _batch(self, row: RowId, decoding: Decoding, progress: Progress) -> Batch:
        self.dataset.encoder.decoding = decoding
        with self.dataset.encoder.shortcuts():
            options = LoadOptions(transform=False, edit=_with_short_videos, reserve=progress.reserve)
            sample = self.dataset.load(row, 0, 0, options)
            return self.collate([sample.features])

    def _matches(self, row: RowId, decoding: Decoding, expected: Batch, progress: Progress) -> bool:
        try:
            found = list(mismatches(self._batch(row, decoding, progress), expected))
            return not found or (decoding == "fast" and all(mismatch.is_slight for mismatch in found))
        except Outage:
            raise
        except Exception:
            return False


def _with_short_videos(row: Row) -> Row:
    """Returns the row with only the beginning of each video, so that a long video costs no more than a short one."""

    def shortened(media: Media) -> Media:
        if media.is_frame_list:
            return replace(media, source=media.source[:_MOST_FRAMES])
        return replace(media, source=beginning_of(media.source, _MOST_SECONDS)) if media.is_video_file else media

    # A segment may lie after the beginning.
    settings = {name: value for name, value in row.media_settings.items() if name not in ("video_start", "video_end")}
    others = {name: _with_short_videos(each) for name, each in row.others.items()}
    return replace(row, media=tuple(map(shortened, row.media)), media_settings=settings, others=others)
