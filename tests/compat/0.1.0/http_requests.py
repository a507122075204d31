"""The HTTP requests that a program written for 0.1.0 sends, with every documented field.

A case is a route, its headers and some bodies. Biases and constraints decide each reply, so its
shape does not depend on what the model would draw.
"""

EOS, BRACE, A, B, CLOSE_THINK, OPEN_CALL = 2, 128, 260, 261, 274, 275  # tokens of the tiny model
KEY = {"Authorization": "Bearer editor-key-for-the-tests"}
ANTHROPIC = {"x-api-key": "batch-key-for-the-tests", "anthropic-version": "2023-06-01"}
HELLO = [{"role": "user", "content": "hello"}]
TOO_LONG = [{"role": "user", "content": "z" * 2049}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's", "parameters": CITY, "strict": True}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = '{"city": "Oslo"}'
SAMPLING = {
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 7,
    "repetition_penalty": 1.01,
    "frequency_penalty": 0.1,
    "ignore_eos": False,
}
METADATA = {
    "user": "ada",
    "metadata": {"a": "b"},
    "store": False,
    "service_tier": "auto",
    "safety_identifier": "ada",
    "prompt_cache_key": "a",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
}


def saying(*tokens):
    """Return fields under which any build draws these tokens, in order, and then ends."""
    bias = {str(token): 100 - 15 * place for place, token in enumerate([*tokens, EOS])}
    return {"logit_bias": bias, "presence_penalty": 100, "temperature": 0}


def plain_and_streamed(route, headers, base, changes):
    return {
        route + note: (route, headers, [base | change | {"stream": stream} for change in changes])
        for note, stream in [("", False), (", streamed", True)]
    }


THINKING = saying(A, CLOSE_THINK, B)

CHAT = {"model": "any", "messages": HELLO} | saying(A, B)
NAMED = {"type": "function", "function": {"name": "weather"}}
PAST_CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CHATS = [
    SAMPLING | METADATA | {"model": None, "prediction": {}, "cache_prompt": True},
    {"functions": [], "function_call": "none", "modalities": ["text"], "verbosity": "medium"},
    {"max_tokens": 1, "n": 2, "logprobs": True, "top_logprobs": 2},
    {"max_completion_tokens": 4, "stop": ["b"], "stream_options": {"include_usage": True}},
    {"response_format": {"type": "text"}, "stop": "b"},
    {"response_format": {"type": "json_object"}} | saying(BRACE),
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}},
    {"json_schema": CITY},
    {"regex": "Rome"},
    {"grammar": 'root ::= "Rome"'},
    {"think": True} | THINKING,
    {"chat_template_kwargs": {"enable_thinking": True}} | THINKING,
    {"reasoning_effort": "none"},
    {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False} | saying(),
    {"tools": [TOOL], "tool_choice": NAMED},
    {
        "tools": [TOOL],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [NAMED]},
        },
    },
    {
        "tools": [TOOL],
        "tool_choice": "none",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Be kind."},
            {"role": "user", "content": [{"type": "text", "text": "hello"}], "name": "Ada"},
            {"role": "assistant", "reasoning_content": "a", "tool_calls": [PAST_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
    },
]

COMPLETION = {"model": "any", "prompt": "hello"} | saying(A, B)
COMPLETIONS = [
    SAMPLING | METADATA | {"suffix": "", "best_of": 1, "stop": "b"},
    {"prompt": [1, A], "max_tokens": 1, "n": 2, "stream_options": {"include_usage": True}},
    {"prompt": ["a", "b"], "echo": True, "logprobs": 2},
    {"prompt": [[1, A], [1, B]], "regex": "Rome"},
]

RESPONSE = {"model": "any", "input": "hello"} | saying(A, B)
FLAT = {"type": "function"} | FUNCTION
FLAT_NAMED = {"type": "function", "name": "weather"}
RESPONSES = [
    SAMPLING | METADATA | {"client_metadata": {}, "stream_options": {}, "max_tool_calls": 1},
    {"background": False, "truncation": "disabled", "context_management": []},
    {"instructions": "Be brief.", "max_output_tokens": 1, "include": []},
    {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "reasoning": {"effort": "none"}},
    {"text": {"format": {"type": "json_object"}}} | saying(BRACE),
    {"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}},
    {"reasoning": {"effort": "low", "summary": "auto"}} | THINKING,
    {"tools": [FLAT], "tool_choice": FLAT_NAMED, "parallel_tool_calls": False},
    {
        "tools": [FLAT],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_NAMED]},
    },
    {"tools": [{"type": "namespace", "name": "sky", "tools": [FLAT]}], "tool_choice": "required"}
    | saying(),
    {
        "tools": [FLAT],
        "tool_choice": "none",
        "input": [
            {"role": "developer", "content": "Be kind."},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        ],
    },
]

MESSAGE = {"model": "any", "messages": HELLO, "max_tokens": 200} | saying(A, B)
SCHEMA_TOOL = {"name": "weather", "description": "Today's", "input_schema": CITY, "strict": True}
FORMAT = {"type": "json_schema", "schema": CITY}
MESSAGES = [
    SAMPLING | {"metadata": {"user_id": "ada"}, "cache_control": {"type": "ephemeral"}},
    {"service_tier": "auto", "speed": "standard", "inference_geo": "us", "diagnostics": {}},
    {"user_profile_id": "a", "workspace_id": "a", "thinking": {"type": "disabled"}},
    {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
    {"system": "Be brief.", "max_tokens": 1},
    {"system": [{"type": "text", "text": "Be brief."}], "stop_sequences": ["b"]},
    {"output_config": {"format": FORMAT, "effort": "low"}},
    {"output_format": FORMAT},
    {"thinking": {"type": "enabled", "budget_tokens": 1024}} | THINKING,
    {"thinking": {"type": "adaptive", "display": "omitted"}} | THINKING,
    {"tools": [SCHEMA_TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
    {"tools": [SCHEMA_TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    | saying(),
    {"tools": [SCHEMA_TOOL], "tool_choice": {"type": "none"}},
    {
        "tools": [SCHEMA_TOOL | {"defer_loading": True}],
        "tool_choice": {"type": "auto"},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hello"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a", "signature": ""},
                    {"type": "redacted_thinking", "data": "a"},
                    {"type": "tool_use", "id": "1", "name": "search", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "is_error": False,
                        "content": [{"type": "tool_reference", "tool_name": "weather"}],
                    }
                ],
            },
        ],
    },
]

OLLAMA = {"model": "any:latest", "options": saying(A, B)}
LOADING = {"num_ctx": 8, "num_keep": 1, "num_batch": 8, "num_gpu": 0, "num_thread": 1}
NEUTRAL = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "penalize_newline": True, "use_mmap": True}
OLLAMAS = [
    {"options": saying(A, B) | SAMPLING | LOADING | NEUTRAL, "keep_alive": "5m"},
    {"options": saying(A, B) | {"stop": ["b"], "repeat_penalty": 1.01, "repeat_last_n": -1}},
    {"options": saying(A, B) | {"num_predict": 1, "seed": -1}},
    {"images": [], "suffix": "", "template": "", "context": [], "truncate": False, "shift": False},
    {"logprobs": True, "top_logprobs": 2},
    {"format": "json", "options": saying(BRACE)},
    {"format": CITY},
    {"think": True, "options": THINKING},
    {"think": "low", "options": THINKING},
]
OLLAMA_CHATS = [
    *OLLAMAS,
    {"tools": [TOOL], "options": saying(OPEN_CALL)},  # nothing else can demand a call here
    {
        "tools": [TOOL],
        "messages": [
            *HELLO,
            {
                "role": "assistant",
                "thinking": "a",
                "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
            },
            {"role": "tool", "tool_name": "weather", "content": "Rain"},
        ],
    },
]
OLLAMA_PROMPTS = [*OLLAMAS, {"system": "Be brief."}, {"raw": True}]

# Each dialect's route, its headers, and how it carries a chat's messages.
DIALECTS = {
    "POST /v1/chat/completions": (KEY, "messages"),
    "POST /v1/responses": (KEY, "input"),
    "POST /v1/messages": (ANTHROPIC, "messages"),
    "POST /api/chat": (KEY, "messages"),
}


def refusals(route, headers, messages):
    good = {"model": "any", messages: HELLO}
    wrong_key = headers | {"Authorization": "Bearer wrong", "x-api-key": "wrong"}
    too_large = headers | {"Content-Length": str(5 * 2**20)}
    return {
        f"{route}, invalid": (route, headers, [good | {messages: 1}]),
        f"{route}, unsupported": (route, headers, [good | {"no_such_field": 1}]),
        f"{route}, over the context": (route, headers, [good | {messages: TOO_LONG}]),
        f"{route}, wrong key": (route, wrong_key, [good]),
        f"{route}, foreign host": (route, headers | {"Host": "foreign.example"}, [good]),
        f"{route}, too large": (route, too_large, [good]),
    }


def case(route, headers=KEY, *bodies, note=""):
    return {f"{route}, {note}" if note else route: (route, headers, list(bodies) or [None])}


ORIGIN = {"Origin": "https://app.example"}
CASES = {
    **plain_and_streamed("POST /v1/chat/completions", KEY, CHAT, CHATS),
    **plain_and_streamed("POST /v1/completions", KEY, COMPLETION, COMPLETIONS),
    **plain_and_streamed("POST /v1/responses", KEY, RESPONSE, RESPONSES),
    **plain_and_streamed("POST /v1/messages", ANTHROPIC, MESSAGE, MESSAGES),
    **plain_and_streamed("POST /api/chat", KEY, OLLAMA | {"messages": HELLO}, OLLAMA_CHATS),
    **plain_and_streamed("POST /api/generate", KEY, OLLAMA | {"prompt": "a"}, OLLAMA_PROMPTS),
    **case("POST /api/generate", KEY, OLLAMA | {"prompt": "a"}, note="streamed by default"),
    **case("POST /api/generate", KEY, {"model": "any"}, note="to load"),
    **case("POST /api/chat", KEY, {"model": "any"}, note="to load"),
    **case("POST /v1/messages/count_tokens", ANTHROPIC, {"model": "any", "messages": TOO_LONG}),
    **case("GET /v1/models"),
    **case("GET /v1/models/any/name"),
    **case("GET /v1/models", ANTHROPIC, note="for Anthropic"),
    **case("GET /v1/models/any/name", ANTHROPIC, note="for Anthropic"),
    **case("GET /api/tags"),
    **case("GET /api/ps"),
    **case("GET /api/version"),
    **case("POST /api/show", KEY, {"model": "any"}, {"name": "any"}),
    **case("POST /tokenize", KEY, {"text": "a", "model": "any"}, {"content": "a"}, {"prompt": "a"}),
    **case("POST /detokenize", KEY, {"tokens": [A], "model": "any"}),
    **case("GET /health", {}),
    **case("GET /metrics"),
    **case("GET /", {}),
    **case("GET /timeline"),
    **case("GET /absent"),
    **case("GET /tokenize"),
    **case("GET /health", ORIGIN | {"Host": "proxy.example"}, note="from an allowed page"),
    **case("OPTIONS /v1/chat/completions", ORIGIN),
}
for priority in ("interactive", "normal", "background", "unknown"):
    asked = KEY | {"x-laneway-priority": priority}
    CASES |= case("POST /tokenize", asked, {"text": "a"}, note=f"at {priority} priority")
for route, (headers, messages) in DIALECTS.items():
    CASES |= refusals(route, headers, messages)

# These go to a daemon that serves two models.
CASES_OF_TWO_MODELS = {
    f"{route}, unknown model": (route, headers, [{"model": "absent", messages: HELLO}])
    for route, (headers, messages) in DIALECTS.items()
}
