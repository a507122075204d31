"""OpenAI's completions and its Responses have some fields in common."""

from typing import Literal

from msgspec import Struct

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.records import Usage
from laneway_daemon.doors.http.translation.chats import ANY_OBJECT
from laneway_daemon.doors.http.translation.fields import Json

METADATA = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
)


class Format(Struct):
    """This is the kind of output asked for: free text, any JSON object, or JSON to a schema.

    It is `text.format` in /v1/responses, and the base of `response_format` in OpenAI's completions.
    """

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


def schema_for(wanted: Format | None) -> Json | None:
    """Return the JSON Schema that an output format asks for, or None for free text or no format.

    Raise InvalidRequest if the type `json_schema` has no schema.
    """
    if wanted is None or wanted.type == "text":
        return None
    if wanted.schema is None and wanted.type == "json_schema":
        raise InvalidRequest.of_field("json_schema", "the type json_schema needs a schema")
    return ANY_OBJECT if wanted.schema is None else wanted.schema


def keep_allowed_tools(tools: list[Json], names: list[str]) -> list[Json]:
    """Return the tools in `names`, for the tool_choice `allowed_tools`.

    Raise InvalidRequest for a name that no tool has.
    """
    allowed = set(names)
    kept = [tool for tool in tools if tool["function"]["name"] in allowed]
    if unknown := allowed - {tool["function"]["name"] for tool in kept}:
        raise InvalidRequest.of_field(
            "tool_choice", f"{min(unknown)[:128]!r} is not among the tools"
        )
    return kept


def cache_details(usages: list[Usage]) -> Json:
    """Return the prompts' cached tokens, with how many came from disk if any did."""
    details = {"cached_tokens": sum(usage.cached_tokens for usage in usages)}
    from_disk = sum(usage.disk_cached_tokens for usage in usages)
    return details | {"disk_cached_tokens": from_disk} if from_disk else details


def refusal_as_text(part: object) -> object:
    """Return a part of a message's content, as text if it is another model's refusal."""
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part
