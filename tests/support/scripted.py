"""The tiny model's template and tags for the tests of agents, and biases that steer its replies."""

import json

from tests.support.tiny import FIRST_BYTE

TAGS = ["<think>", "</think>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TAGS += ["<|file_sep|>", "<|repo_name|>"]
OPEN, CLOSE, PREFIX, SUFFIX, MIDDLE, FILE, REPOSITORY = range(273, 280)
BOS, EOS = 1, 2
TEMPLATE = (
    "{{ bos_token }}{{ reasoning_effort }}{{ mood }}{% for m in messages %}"
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}"
    "[assistant]{{ '<think>' if enable_thinking }}"
    "{{ '<think></think>' if enable_thinking is false }}"
)
LETTERS = {"logit_bias": dict.fromkeys(range(260, 268), 50), "temperature": 1, "seed": 1}
HI = {"role": "user", "content": "hi"}


def byte(character):
    return FIRST_BYTE + ord(character)


def events(text):
    """The data of each server-sent event or line of JSON."""
    lines = (line.removeprefix("data: ") for line in text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def rendered(daemon, messages, **fields):
    return daemon.http("/apply-template", {"messages": messages} | fields)[2]["prompt"]
