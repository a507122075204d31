"""Each program's requests, in the shapes that it was seen to send and in other words."""

import json
import re

import numpy as np
import pytest

from tests.support.scripted import EOS, LETTERS

SYSTEM, TASK, RESULT = "Work with care.", "Open a.txt.", "It says walrus."
CALLED = "first.txt"
ARGUMENTS = json.dumps({"path": CALLED})
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "offset": {"type": "integer", "minimum": 0, "maximum": 2**53 - 1},
    },
    "required": ["path"],
}
CLOSED = SCHEMA | {"additionalProperties": False}
READ = {"name": "read", "description": "Show a file."}
CACHED = {"cache_control": {"type": "ephemeral"}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(text, kind="text", **more):
    return [{"type": kind, "text": text, **more}]


def codex(turn):
    def item(role, text):
        return {"type": "message", "id": "msg_1", **said(role, parts(text, "input_text"))}

    tool = {"type": "function", **READ, "strict": False, "parameters": CLOSED}
    call = {"type": "function_call", "status": "completed", "id": "fc_1", "call_id": "c"}
    later = [
        call | {"name": "read", "namespace": "files", "arguments": ARGUMENTS},
        {"type": "function_call_output", "id": "fco_1", "call_id": "c", "output": RESULT},
    ]
    return {
        "input": [item("developer", SYSTEM), item("user", TASK), *later * turn],
        "tools": [
            tool,
            {"type": "namespace", "name": "files", "description": "For files.", "tools": [tool]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": str(turn)},
    }


def claude_code(turn):
    use = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": CALLED}}
    later = [
        said("assistant", [{"type": "thinking", "thinking": "So.", "signature": ""}, use]),
        said("user", [{"type": "tool_result", "tool_use_id": "c", "content": RESULT, **CACHED}]),
    ]
    setting = said("system", parts("It is Monday.", **CACHED), output_config={"effort": "medium"})
    return {
        "system": parts(f"x-anthropic-billing-header: turn={turn};") + parts(SYSTEM, **CACHED),
        "messages": [said("user", parts(TASK)), setting, *later * turn],
        "tools": [
            READ | {"input_schema": CLOSED},
            {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "metadata": {"user_id": "{}"},
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    }


def opencode(turn):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
    later = [said("assistant", "", tool_calls=[call]), said("tool", RESULT, tool_call_id="c")]
    return {
        "max_tokens": 32000,
        "messages": [said("system", SYSTEM), said("user", TASK), *later * turn],
        "tools": [{"type": "function", "function": READ | {"parameters": SCHEMA}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    }


def aider(turn):
    later = [said("assistant", CALLED), said("user", RESULT)]
    messages = [said("system", SYSTEM), said("user", TASK), *later * turn]
    return {"messages": [it | {"images": []} for it in messages], "options": {"num_ctx": 9018}}


def open_webui(turn):
    later = [said("assistant", CALLED), said("user", f"<source id=1>{RESULT}</source>")]
    messages = [said("system", SYSTEM), said("user", TASK), *later * turn]
    return {"messages": messages, "options": {"num_predict": 1000}, "stream": False}


def litellm_as_ollama(turn):
    call = {"function": {"name": "read", "arguments": {"path": CALLED}}}
    later = [said("assistant", "", tool_calls=[call]), said("tool", RESULT, tool_call_id="c")]
    messages = [said("system", SYSTEM), said("user", TASK), *later * turn]
    return {
        "messages": [message | {"images": []} for message in messages],
        "tools": opencode(0)["tools"],
    }


def litellm_as_responses(turn):
    output = parts(RESULT, "input_text")
    later = [
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    return {
        "instructions": SYSTEM,
        "input": [{"type": "message", **said("user", parts(TASK, "input_text"))}, *later * turn],
        "tools": [{"type": "function", **READ, "parameters": SCHEMA, "strict": None}],
    }


PROGRAMS = [
    (codex, "/v1/responses", "tools[type=web_search]"),
    (claude_code, "/v1/messages?beta=true", None),
    (opencode, "/v1/chat/completions", None),
    (aider, "/api/chat", None),
    (open_webui, "/api/chat", None),
    (litellm_as_ollama, "/api/chat", None),
    (litellm_as_responses, "/v1/responses", None),
]


@pytest.mark.parametrize(("program", "route", "ignored"), PROGRAMS)
def test_a_programs_turns_are_answered_and_the_second_computes_only_what_is_new(
    daemon, program, route, ignored
):
    prompts, cached = [], []
    for turn in (0, 1):
        body = {"model": "its-makers-own", "stream": True} | program(turn)
        body = json.loads(json.dumps(body).replace(SYSTEM, f"{program.__name__}: {SYSTEM}"))
        ending = {"logit_bias": {EOS: 100}}  # the tiny model would not end by itself
        body |= {"options": body.get("options", {}) | ending} if "api" in route else ending
        before = daemon.status().totals.cached_tokens
        status, headers, reply = daemon.http(route, body)
        assert (status, headers["x-laneway-ignored"]) == (200, ignored), reply
        text = reply if isinstance(reply, str) else json.dumps(reply)
        assert re.search(r'"done": ?true|\[DONE]|message_stop|response\.completed', text)
        counts = re.findall(r'"(?:input_tokens|prompt_tokens|prompt_eval_count)": ?(\d+)', text)
        prompts.append(int(counts[0]))
        cached.append(daemon.status().totals.cached_tokens - before)
    assert prompts[1] > prompts[0] + len(CALLED + RESULT)
    assert cached[1] >= prompts[0] - 2  # all but any tags of reasoning


def test_the_evaluation_harness_gets_the_log_probability_of_each_token_of_its_prompts(
    daemon, client
):
    prompts = [[1, 40, 50, 60, 70], [1, 40, 50, 61]]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234}
    choices = daemon.http("/v1/completions", body | {"echo": True} | LETTERS)[2]["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        first, *scores, _ = choice["logprobs"]["token_logprobs"]
        assert first is None
        assert np.array_equal(scores, client.score(prompt))
