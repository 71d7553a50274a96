"""Matches placeholders to media, and tells them from the same characters meant as text."""

from collections.abc import Mapping
from dataclasses import replace

from vlm_data_plugin.errors import BadRow, Reason, UnfilledPlaceholder
from vlm_data_plugin.types import Kind, Message, Row, text_of

_GUARD = "\ufdd0"  # a noncharacter, which Unicode keeps for such internal use


def match_placeholders(
    row: Row, placeholders: Mapping[Kind, str], never_in: str | None = None, adds_any_missing: bool = False
) -> Row:
    """Returns the row with exactly one placeholder for each of its media.

    Media of a kind that has no placeholder goes in front of the first question. Placeholders in answers are text if
    the prompts account for all the media, and are then hidden from the host until `reveal_placeholders`. Another
    reply shares the media of the last message if that has any, and its placeholders are text otherwise.

    Args:
        row: The row, as its record has it.
        placeholders: What stands for each kind of media.
        never_in: A role in whose messages all placeholders are text.
        adds_any_missing: Whether media also goes in front when the text has a placeholder for only some of it.

    Raises:
        BadRow: If the placeholders cannot be matched to the media.
    """
    for placeholder in placeholders.values() if never_in else ():
        row = _hide(row, placeholder, never_in)
    row = _with_videos_at_image_tags(row, placeholders)
    for kind in "image", "audio", "video":  # the order in which ms-swift puts them in front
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
            detail = f"the text has {wanted} {placeholder} for {given} {kind} file(s)."
            if given:
                raise BadRow(Reason.PLACEHOLDER_MISMATCH, detail)
            error = UnfilledPlaceholder(Reason.PLACEHOLDER_MISMATCH, detail)
            error.kind, error.found = kind, frozenset(media.kind for media in row.media)
            raise error
        row = _with_replies_matched(row, placeholder)
    return row


def reveal_placeholders(text: str) -> str:
    """Restores hidden placeholders. For the host to call once it has filled the real ones."""
    return text.replace(_GUARD, "")


def count_literal(row: Row, placeholder: str) -> int:
    """Returns how often `placeholder` is meant as text in a row whose placeholders have been matched."""
    in_all = sum(reveal_placeholders(text).count(placeholder) for text in row.texts())
    return in_all - sum(media.placeholder == placeholder for media in row.media)


def _with_videos_at_image_tags(row: Row, placeholders: Mapping[Kind, str]) -> Row:
    """LLaVA's datasets mark the place of a video with the placeholder of an image."""
    videos = len(row.of_kind("video"))
    if not videos or row.of_kind("image") or row.count(placeholders["video"]):
        return row
    image, video = placeholders["image"], placeholders["video"]
    in_prompts = _hide(row, image, "assistant")
    if in_prompts.count(image) != videos:
        return row
    return in_prompts.with_text(lambda message: text_of(message).replace(image, video))


def _in_front(row: Row, placeholders: str) -> Row:
    messages = list(row.messages)
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    first = min(row.turns()[0].start, len(messages) - 1) if first is None else first
    messages[first] = {**messages[first], "content": placeholders + text_of(messages[first])}
    return replace(row, messages=tuple(messages))


def _with_replies_matched(row: Row, placeholder: str) -> Row:
    in_answer, replies = (
        Row(row.messages[-1:]).count(placeholder),
        {name: Row(each) for name, each in row.replies.items()},
    )
    for name, reply in replies.items() if in_answer else ():
        if reply.count(placeholder) != in_answer:
            detail = f"its answer has {in_answer} {placeholder} and `{name}` has {reply.count(placeholder)}"
            raise BadRow(Reason.PLACEHOLDER_MISMATCH, f"{detail}, but both get the same media.")
    if in_answer or not replies:
        return row
    return replace(
        row, replies={name: _hide(reply, placeholder, "assistant").messages for name, reply in replies.items()}
    )


def _hide(row: Row, placeholder: str, role: str | None) -> Row:
    """Breaks up the placeholder in the messages of this role, so that the host does not find it."""

    def hide(message: Message) -> str:
        if message["role"] != role:
            return text_of(message)
        return text_of(message).replace(placeholder, placeholder[0] + _GUARD + placeholder[1:])

    return row.with_text(hide) if row.count(placeholder) else row
