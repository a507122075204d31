"""The `messages` of OpenAI's chat are read, with whatever else clients keep in them."""

from msgspec import Struct

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.requests import Message, Messages
from laneway_daemon.doors.http.openai.conventions import refusal_as_text
from laneway_daemon.doors.http.translation.chats import note_for_unreadable
from laneway_daemon.doors.http.translation.fields import Json, convert_fields
from laneway_daemon.doors.http.translation.notes import ignore

# Clients send a reply's message back whole, and these add nothing to its content.
_NEVER_MATTER = {"parsed", "cache_control", "prefix"}
_RENAMED = {"reasoning_content": "reasoning"}


class _Chat(Struct):
    """This wraps the list, so that an error's path starts with `messages`."""

    messages: Messages


def read_messages(messages: list[Json]) -> list[Message]:
    """Return a chat's messages, or raise an Error that names the field at fault."""
    return convert_fields(
        {"messages": [_known_fields(*it) for it in enumerate(messages)]}, _Chat
    ).messages


def _known_fields(index: int, message: Json) -> Json:
    """Return the fields of a message that a `Message` has, and note any others."""
    fields = {}
    for name, value in message.items():
        if value in (None, []) or name in _NEVER_MATTER:
            continue
        if (name := _RENAMED.get(name, name)) in Message.__struct_fields__:
            fields[name] = value
        else:
            refusal = InvalidRequest.of_field(f"messages[{index}]", f"unknown field `{name[:80]}`")
            ignore(f"messages[].{name}", refusal)
    if fields.get("role") == "tool" and isinstance(parts := fields.get("content"), list):
        fields["content"] = list(map(_as_text_part, parts))
    elif isinstance(parts := fields.get("content"), list):
        fields["content"] = list(map(refusal_as_text, parts))
    return fields


def _as_text_part(part: object) -> object:
    """Return a part of a tool's result, with a note in place of an image or a file."""
    if isinstance(part, dict) and (kind := part.get("type")) in (
        "image_url",
        "file",
        "input_audio",
    ):
        return {"type": "text", "text": note_for_unreadable(kind)}
    return part
