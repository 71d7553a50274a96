"""Converts ms-swift's formats for a preference pair to one prompt with two replies, wherever that is possible."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hosts.pairs import UnclearPair, with_rejected
from vlm_data_plugin.media.finding import fetched
from vlm_data_plugin.media.images import as_configured, render_image
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.types import KINDS, Media, MediaSource, Message, Record, Row, text_of

_PREFIX = "rejected_"
_COLUMNS = ("images", "videos", "audios", "tools", "objects")
_WHERE_MEDIA_GOES = "Give the media of the rejected side in `rejected_images`, `rejected_videos` or `rejected_audios`."


def read_pair(fields: Record, read_side: Callable[[Record], Row], config: Config) -> Row:
    """Returns a preference pair as one row, which holds the chosen conversation and the rejected reply.

    If the rejected side has its own prompt, media, tools or boxes, the row keeps them in `fields`, under names that
    start with `rejected_`.

    Args:
        fields: A record in ms-swift's standard format. The function removes keys from this dictionary.
        read_side: Converts the fields of one side, without the `rejected_` prefix, to a row.
        config: The options of the dataset.

    Raises:
        BadRow: If the record is not a valid pair.
        UnclearPair: If it is not clear which media or boxes belong to the rejected side.
    """
    given = {name.removeprefix(_PREFIX): fields.pop(name) for name in list(fields) if name.startswith(_PREFIX)}
    messages, end = fields["messages"], _prompt_length(fields["messages"])
    other = _rejected_messages(given, messages, end)
    has_same_prompt = other[:end] == messages[:end] and _prompt_length(other) == end
    own = {name: given[name] for name in _COLUMNS if given.get(name)}
    if has_same_prompt:
        own = {name: value for name, value in own.items() if value != fields.get(name)}
    if other == messages and not own and "response" in given:
        detail = (
            "the chosen and rejected answers are the same, and the row has no `rejected_images` or "
            "`rejected_objects` to tell them apart."
        )
        raise BadRow(Reason.MALFORMED_RECORD, detail)

    chosen = read_side(fields)
    side = {"messages": other, **own}
    if has_same_prompt:
        if "objects" not in own:
            _require_shared_marks(chosen, end, other[end:])
        side = _shared_media(chosen, end, other[end:], own) | side
        if not own.keys() & {f"{kind}s" for kind in KINDS} or not all(map(text_of, other[:end])):
            # Reuse the chosen prompt, in which placeholders have already replaced any inline media.
            side["messages"] = [*chosen.messages[:end], *other[end:]]
    try:
        rejected = read_side(side)
    except BadRow as fault:
        if fault.reason == Reason.PLACEHOLDER_MISMATCH:
            raise UnclearPair(fault.reason, f"on the rejected side, {fault.detail} {_WHERE_MEDIA_GOES}") from None
        raise BadRow(fault.reason, f"on the rejected side, {fault.detail}", fault.media) from None

    differing: Record = {name: own[name] for name in ("tools", "objects") if name in own}
    shares_prompt = has_same_prompt and rejected.messages[:end] == chosen.messages[:end]
    for kind in KINDS:
        ours, theirs = ([id(media.source) for media in each.of_kind(kind)] for each in (chosen, rejected))
        if ours != theirs if shares_prompt else theirs:
            differing[f"{kind}s"] = [_opened(media, config) for media in rejected.of_kind(kind)]
    if shares_prompt:
        chosen = with_rejected(chosen, rejected.messages[end:])
    else:
        differing["messages"] = list(map(dict, rejected.messages))
    return replace(chosen, fields={**chosen.fields, **{_PREFIX + name: value for name, value in differing.items()}})


def has_second_prompt(row: Row) -> bool:
    """Returns whether the rejected side has its own prompt, media, tools or boxes. Such a pair cannot be fitted."""
    return any(name.startswith(_PREFIX) and value is not None for name, value in row.fields.items())


def with_rejected_side(inputs: Record, reply: Sequence[Message]) -> Record:
    """Returns the template's `inputs` with `rejected_` fields added for the same prompt followed by `reply`.

    Both sides share the same media objects, so each image is decoded only once.
    """
    prompt = inputs["messages"][: _prompt_length(inputs["messages"])]
    side = inputs | {"messages": [dict(message) for message in (*prompt, *reply)]}
    rejected = {_PREFIX + name: value for name, value in side.items() if not name.startswith(_PREFIX)}
    given = {name: value for name, value in inputs.items() if value is not None}
    return rejected | given


def _rejected_messages(given: Record, messages: list[Message], end: int) -> list[Message]:
    """Returns the whole conversation of the rejected side.

    `given` holds the `rejected_` fields without their prefix, and `end` is the number of messages in the prompt.
    `rejected_response` may be text, a list of typed content parts, or the messages that follow the last question.
    """
    response = given.get("response")
    if response is None:
        if not given.get("messages") and not any(given.get(f"{kind}s") for kind in KINDS):
            detail = "the row is not a preference pair: it has no rejected_response or rejected_messages."
            raise BadRow(Reason.MALFORMED_RECORD, detail)
        other = given.get("messages") or messages  # the two sides may differ only in their media
        return other if _prompt_length(other) else [*messages[:end], *other]
    is_one_answer = not isinstance(response, list) or any(
        isinstance(each, dict) and "type" in each for each in response
    )
    items = [response] if is_one_answer else response
    reply = [
        item if isinstance(item, dict) and "role" in item else {"role": "assistant", "content": item} for item in items
    ]
    if len(reply) != 1 and all(each["role"] == "assistant" and not each.get("tool_calls") for each in reply):
        raise BadRow(Reason.MALFORMED_RECORD, f"`rejected_response` has {len(reply)} answers. Make a row for each.")
    return [*messages[:end], *reply]


def _shared_media(chosen: Row, end: int, reply: Sequence[Message], own: Record) -> Record:
    """Returns the media columns that the rejected side takes from the chosen side.

    The columns have the prompt's media, and the chosen reply's media too if the rejected reply has placeholders for it.
    """
    columns = {}
    for kind in KINDS:
        media = chosen.of_kind(kind)
        if media and f"{kind}s" not in own:
            placeholder = media[0].placeholder
            in_prompt, in_reply = Row(chosen.messages[:end]).count(placeholder), Row(tuple(reply)).count(placeholder)
            in_chosen = len(media) - in_prompt
            if in_chosen and in_reply not in (0, in_chosen):
                detail = (
                    f"the chosen answer has {in_chosen} {placeholder} placeholder(s), but the rejected answer has "
                    f"{in_reply}. {_WHERE_MEDIA_GOES}"
                )
                raise UnclearPair(Reason.PLACEHOLDER_MISMATCH, detail)
            columns[f"{kind}s"] = media if in_reply else media[:in_prompt]
    return columns


def _require_shared_marks(chosen: Row, end: int, reply: Sequence[Message]) -> None:
    """Raises UnclearPair unless the rejected reply can use the same boxes and object names as the chosen reply.

    ms-swift fills both sides from the start of `objects`, so a box that is meant for the rejected side is never used.
    """
    for placeholder, values in chosen.marks.items():
        in_chosen, in_reply = Row(chosen.messages[end:]).count(placeholder), Row(tuple(reply)).count(placeholder)
        if values and in_reply and (in_reply > in_chosen or len(values) > chosen.count(placeholder)):
            detail = f"it is not clear what fills {placeholder} in the rejected answer. Add `rejected_objects`."
            raise UnclearPair(Reason.PLACEHOLDER_MISMATCH, detail)


def _opened(media: Media, config: Config) -> MediaSource:
    """Returns the rejected side's own image, video or audio in the form that the template takes.

    This media is never fitted, so the media can be opened while the record is read.
    """
    media = as_configured(replace(media, source=fetched(media.source)), config)
    if media.kind == "image":
        return render_image(media)
    return render_video(media) if media.kind == "video" else as_path(media.source)


def _prompt_length(messages: Sequence[Message]) -> int:
    """Returns the number of messages up to and including the last question."""
    return max((number + 1 for number, message in enumerate(messages) if message["role"] == "user"), default=0)
