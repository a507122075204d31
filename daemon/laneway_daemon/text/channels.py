"""A reply of gpt-oss is a row of messages, and each one's header names its channel.

A message is `<|start|>assistant`, the rest of its header, `<|message|>`, a body and `<|end|>`. The
prompt holds the start of the first. Reasoning is in the channel `analysis`, and the answer is in
`final`. A call's header is addressed to its tool, and a remark before a call is in `commentary`.
"""

import re

START, BODY, END = "<|start|>assistant", "<|message|>", "<|end|>"
MARKERS = (END, BODY, "<|start|>", "<|channel|>", "<|constrain|>")
TAGS = (f"<|channel|>analysis{BODY}", END)
REMARK = f"<|channel|>commentary{BODY}"
FINALS = (f"<|channel|>final{BODY}", f"<|channel|>final <|constrain|>json{BODY}")
ADDRESSES = ("<|channel|>commentary to=functions.", " to=functions.")  # a tool's name follows
HEADER_STARTS = (*MARKERS, "to=")
MAX_HEADER_CHARACTERS = 256  # enough for the longest name of a tool

_RECIPIENT = re.compile(r"to=(?!assistant\b)(?:functions\.)?([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>(\w*)")


def read_header(header: str) -> tuple[str, str]:
    """Return a header's channel and the tool that it addresses. Either is "" if it has none."""
    channels, tools = _CHANNEL.findall(header), _RECIPIENT.findall(header)
    return channels[-1] if channels else "", tools[-1] if tools else ""
