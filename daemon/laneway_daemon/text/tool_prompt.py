"""Tools, calls and results become plain messages for a template that has no known tool form."""

import json
from typing import Any

from laneway_daemon.text.tool_forms import HERMES

Fields = dict[str, Any]

_OFFER = """\
You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "TOOL NAME", "arguments": {{ARGUMENTS AS JSON}}}}
</tool_call>
Its result then comes inside <tool_response>. If you need no tool, just answer."""


def with_tool_prompt(messages: list[Fields], tools: list[Fields]) -> list[Fields]:
    """Rewrite a chat's tool use as plain text, for a chat template with no known tool syntax.

    `tools` are described in the system message. Tool results, and a user message straight after
    them, become one user message, as many templates insist.
    """
    turns: list[list[Fields]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if previous and previous["role"] == "tool" and message["role"] in ("tool", "user"):
            turns[-1].append(_to_plain_message(message))
        else:
            turns.append([_to_plain_message(message)])
    plain = [turn[0] | {"content": "\n".join(part["content"] for part in turn)} for turn in turns]
    if tools:
        offer = _OFFER.format(tools="\n".join(_to_json(tool["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] += "\n\n" + offer
        else:
            plain.insert(0, {"role": "system", "content": offer})
    return plain


def _to_plain_message(message: Fields) -> Fields:
    """Return a message with its tool calls as <tool_call> text, or a tool result as user text."""
    if message["role"] == "tool":
        result = message["content"].replace("</tool_response>", "<\\/tool_response>")
        return {"role": "user", "content": f"<tool_response>\n{result}\n</tool_response>"}
    plain = dict(message)
    calls = [call["function"] for call in plain.pop("tool_calls", ())]
    written = [
        HERMES.head(call["name"]) + _to_json(call["arguments"]) + HERMES.tail for call in calls
    ]
    return plain | {"content": "\n".join(filter(None, [message["content"], *written]))}


def _to_json(value: object) -> str:
    """Return a value as JSON with non-ASCII characters unescaped, as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)
