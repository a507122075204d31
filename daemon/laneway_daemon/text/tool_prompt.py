"""Tools, calls and results become plain messages for a template that cannot show them."""

from typing import Any

from laneway_daemon.text.notations import write_json
from laneway_daemon.text.tool_forms import HERMES, ToolForm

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

    `tools` are described in the system message.
    """
    plain = with_results_as_text(with_calls_as_text(messages, HERMES))
    if tools:
        offer = _OFFER.format(tools="\n".join(write_json(tool["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] += "\n\n" + offer
        else:
            plain.insert(0, {"role": "system", "content": offer})
    return plain


def with_calls_as_text(messages: list[Fields], form: ToolForm) -> list[Fields]:
    """Return a chat in which each message's tool calls follow its text, written in `form`."""
    plain = [dict(message) for message in messages]
    for message in plain:
        if calls := message.pop("tool_calls", None):
            message["content"] = "\n".join(filter(None, [message["content"], form.write(calls)]))
    return plain


def with_results_as_text(messages: list[Fields]) -> list[Fields]:
    """Return a chat in which tool results are the user's text.

    Results in a row, and a user message straight after them, become one message, as many templates
    insist.
    """
    turns: list[list[Fields]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if not (previous and previous["role"] == "tool" and message["role"] in ("tool", "user")):
            turns.append([])
        turns[-1].append(_to_user_message(message) if message["role"] == "tool" else message)
    return [turn[0] | {"content": "\n".join(part["content"] for part in turn)} for turn in turns]


def _to_user_message(result: Fields) -> Fields:
    """Return a tool's result as a user message, inside <tool_response>."""
    text = result["content"].replace("</tool_response>", "<\\/tool_response>")
    return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
