"""Matches placeholders such as <image> to a row's media, and tells them from the same characters in plain text."""

from collections.abc import Mapping
from dataclasses import replace

from vlm_data_plugin.errors import BadRow, Reason, UnfilledPlaceholder
from vlm_data_plugin.types import Kind, Message, Row, text_of

_GUARD = "\ufdd0"  # a noncharacter, which Unicode reserves for internal use


def match_placeholders(
    row: Row, placeholders: Mapping[Kind, str], never_in: str | None = None, adds_any_missing: bool = False
) -> Row:
    """Returns the row with exactly one placeholder for each of its images, videos and audio files.

    If the text has no placeholder for some kind of media, the placeholders are added before the first question.

    If the prompts already have a placeholder for every file, placeholders in the answers count as plain text. They are
    hidden from the host until `reveal_placeholders` restores them.

    If the last message has media, each alternative reply (such as the rejected reply of a pair) shares that media.
    Otherwise, placeholders in an alternative reply count as plain text.

    Args:
        row: The row, as its record has it.
        placeholders: The placeholder for each kind of media.
        never_in: A role in whose messages all placeholders count as plain text.
        adds_any_missing: Whether to add the missing placeholders even if the text already has some of that kind.

    Raises:
        BadRow: If the placeholders cannot be matched to the media.
    """
    for placeholder in placeholders.values() if never_in else ():
        row = _hide(row, placeholder, never_in)
    row = _with_videos_at_image_tags(row, placeholders)
    for kind in "image", "audio", "video":  # the order in which ms-swift prepends missing placeholders
        if kind not in placeholders:
            continue
        placeholder = placeholders[kind]
        wanted, given = row.count(placeholder), len(row.of_kind(kind))
        in_replies = any(Row(reply).count(placeholder) for reply in row.replies.values())
        if wanted < given and not in_replies and (adds_any_missing or not wanted):
            row = _in_front(row, placeholder * (given - wanted))
        elif wanted > given:
            row = _hide(row, placeholder, "assistant")
        if row.count(placeholder) != given:
            detail = f"the text has {wanted} {placeholder} for {given} {kind} file(s). The two counts must match."
            if given:
                raise BadRow(Reason.PLACEHOLDER_MISMATCH, detail)
            error = UnfilledPlaceholder(Reason.PLACEHOLDER_MISMATCH, detail)
            error.kind, error.found = kind, frozenset(media.kind for media in row.media)
            raise error
        row = _with_replies_matched(row, placeholder)
    return row


def reveal_placeholders(text: str) -> str:
    """Returns the text with its hidden placeholders restored. Call this after the host has filled the real ones."""
    return text.replace(_GUARD, "")


def count_literal(row: Row, placeholder: str) -> int:
    """Returns how often `placeholder` occurs as plain text in a row that `match_placeholders` has returned."""
    in_all = sum(reveal_placeholders(text).count(placeholder) for text in row.texts())
    return in_all - sum(media.placeholder == placeholder for media in row.media)


def _with_videos_at_image_tags(row: Row, placeholders: Mapping[Kind, str]) -> Row:
    """Returns the row with video placeholders, if it marks its videos with image placeholders as LLaVA's data does."""
    videos = len(row.of_kind("video"))
    if not videos or row.of_kind("image") or row.count(placeholders["video"]):
        return row
    image, video = placeholders["image"], placeholders["video"]
    in_prompts = _hide(row, image, "assistant")
    if in_prompts.count(image) != videos:
        return row
    return in_prompts.with_text(lambda message: text_of(message).replace(image, video))


def _in_front(row: Row, placeholders: str) -> Row:
    """Returns the row with `placeholders` added at the start of its first question."""
    messages = list(row.messages)
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    first = min(row.turns()[0].start, len(messages) - 1) if first is None else first
    messages[first] = {**messages[first], "content": placeholders + text_of(messages[first])}
    return replace(row, messages=tuple(messages))


def _with_replies_matched(row: Row, placeholder: str) -> Row:
    """Returns the row, with the placeholders of its other replies as plain text if its answer has no placeholder.

    Raises BadRow if the answer has placeholders, and another reply has a different number.
    """
    in_answer, replies = (
        Row(row.messages[-1:]).count(placeholder),
        {name: Row(each) for name, each in row.replies.items()},
    )
    for name, reply in replies.items() if in_answer else ():
        if reply.count(placeholder) != in_answer:
            detail = f"the answer has {in_answer} {placeholder} and `{name}` has {reply.count(placeholder)}"
            raise BadRow(Reason.PLACEHOLDER_MISMATCH, f"{detail}. Both get the same media, so the counts must match.")
    if in_answer or not replies:
        return row
    return replace(
        row, replies={name: _hide(reply, placeholder, "assistant").messages for name, reply in replies.items()}
    )


def _hide(row: Row, placeholder: str, role: str | None) -> Row:
    """Returns the row with a guard character in each `placeholder` of `role`, so that the host does not find it."""

    def hide(message: Message) -> str:
        if message["role"] != role:
            return text_of(message)
        return text_of(message).replace(placeholder, placeholder[0] + _GUARD + placeholder[1:])

    return row.with_text(hide) if row.count(placeholder) else row
