"""Finds audio that is empty, or too long for the model to hear all of it.

The hosts silently cut long audio, but keep its whole transcript.
"""

import math
from dataclasses import replace

from vlm_data_plugin.errors import BadRow, OverlongRow, Reason
from vlm_data_plugin.fitting.token_counter import TokenCounter
from vlm_data_plugin.media.audio import audio_seconds, silence
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.types import Media, Row, describe

_FEWEST_SECONDS = 0.1  # shorter audio can produce zero tokens
_PADDING_SECONDS = 0.25  # the most silence that a codec is expected to add


class AudioCheck:
    """Checks the length of the audio in the rows of one dataset, without decoding that audio."""

    def __init__(self, encoder: Encoder, counter: TokenCounter, allows_cut: bool) -> None:
        self._encoder, self._counter, self._allows_cut = encoder, counter, allows_cut
        self._cuts: bool | None = None

    def changes(self, row: Row) -> list[str]:
        """Returns `[Reason.AUDIO_CUT]` if the host will cut any audio of the row, and otherwise an empty list.

        Raises:
            BadRow: If the audio is empty, or if the model uses the audio of videos and a video has no audio.
            OverlongRow: If the audio would be cut, and the option `cut_audio` is off.
        """
        heard = [media for media in row.media if media.kind == "audio" or self._is_heard_video(media)]
        is_cut = [self._is_cut(media) for media in heard]
        return [Reason.AUDIO_CUT] if any(is_cut) else []

    def _is_heard_video(self, media: Media) -> bool:
        return self._encoder.hears_videos and media.is_video_file

    def _is_cut(self, media: Media) -> bool:
        name, seconds, window = describe(media.source), audio_seconds(media.source), self._encoder.audio_window
        if seconds is None:
            return False
        if seconds < _FEWEST_SECONDS:
            length = f"only {seconds:.3f} seconds of audio" if seconds else "no audio track, or an empty one"
            remedy = (
                " Every video needs an audio track while USE_AUDIO_IN_VIDEO is on." if media.kind == "video" else ""
            )
            raise BadRow(Reason.EMPTY_AUDIO, f"{name} has {length}.{remedy}", name)
        if media.shape:  # the row may use only a segment of the video
            seconds = min(seconds, media.shape.seconds)
        if seconds <= window + _PADDING_SECONDS or not self._cuts_at_window(media):
            return False
        if not self._allows_cut:
            detail = f"{name} has {seconds:.1f} seconds of audio, and the model hears only the first {window:g}."
            raise OverlongRow(Reason.TOO_LONG, f"{detail} Split the audio, or set the option cut_audio to true.", name)
        return True

    def _cuts_at_window(self, media: Media) -> bool:
        """Returns whether audio beyond the encoder's window is cut, by counting the tokens of two silent clips.

        Some hosts and processors instead split longer audio into several windows, which produces more tokens.
        """
        if self._cuts is None:
            audio = Media("audio", None, media.placeholder.replace("video", "audio"))
            full = math.ceil(self._encoder.audio_window)
            with keeping_random_state():
                at_window, beyond = (
                    self._counter.cost(replace(audio, source=silence(seconds)), Row(())) for seconds in (full, full + 2)
                )
            self._cuts = beyond.tokens <= at_window.tokens
        return self._cuts
