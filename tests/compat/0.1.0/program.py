"""A program written for 0.1.0, which uses all of its Python client and needs nothing else.

Each use takes the socket of a daemon that was started with laneway.toml. To run one:
python program.py USE SOCKET
"""

import asyncio
import hashlib
import json
import sys
from pathlib import Path

import laneway

EOS, A, B, C, CLOSE_THINK = 2, 260, 261, 262, 274  # tokens of the tiny model
VOCABULARY = 301
HELLO = [{"role": "user", "content": "hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's", "parameters": CITY, "strict": True},
}
SHORT = {"max_tokens": 4, "ignore_eos": True, "seed": 7}
# Its lane runs only a few tokens ahead of the reader, so the stream is open until it is read.
HELD = {"max_tokens": 24, "ignore_eos": True, "seed": 7, "logits": True}


def saying(*tokens):
    """Return options under which any build draws these tokens, in order, and then ends."""
    bias = {token: 100 - 15 * place for place, token in enumerate([*tokens, EOS])}
    return {"logit_bias": bias, "presence_penalty": 100, "temperature": 0}


def error_of(call):
    try:
        call()
    except laneway.Error as error:
        return error
    return None


def generate(socket):
    with laneway.connect(socket, wait_s=1, reconnect_s=1) as client:
        stream = client.generate(
            "hello",
            model=client.status().model,
            temperature=0.8,
            top_k=40,
            top_p=0.9,
            min_p=0.01,
            repetition_penalty=1.1,
            frequency_penalty=0.1,
            branch=1,
            priority="interactive",
            buffer_tokens=2,
            logprobs=2,
            prompt_logprobs=True,
            **SHORT,
        )
        deltas, result = list(stream), stream.result()
    assert "".join(delta.text for delta in deltas) == result.text
    assert (result.finish_reason, result.seed, result.usage.generated_tokens) == ("length", 7, 4)
    assert [entry.token for entry in result.logprobs] == result.tokens
    assert len(result.prompt_logprobs[-1].top) == 2
    assert result.resources.after.pid


def sampler_chain(socket):
    samplers = [
        {"type": "logit_bias", "bias": {A: 100}},
        {"type": "repetition_penalty", "penalty": 1.1},
        {"type": "presence_penalty", "penalty": 0.1},
        {"type": "frequency_penalty", "penalty": 0.1},
        {"type": "temperature", "t": 0.7},
        {"type": "top_k", "k": 40},
        {"type": "top_p", "p": 0.9},
        {"type": "min_p", "p": 0.1},
    ]
    with laneway.connect(socket) as client:
        stream = client.generate([1, B], samplers=samplers, max_tokens=2, priority="background")
        assert stream.result().text == "aa"


def stops(socket):
    with laneway.connect(socket) as client:
        for options, text, reason in [
            ({"priority": "normal"}, "abc", "eos"),
            ({"stop": "b"}, "a", "stop_string"),
            ({"stop": ["x", "c"]}, "ab", "stop_string"),
            ({"stop_tokens": [B]}, "a", "stop_token"),
        ]:
            result = client.generate("hello", **saying(A, B, C), **options).result()
            assert (result.text, result.finish_reason) == (text, reason)


def chat(socket):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "hello"}], "name": "Ada"},
        {"role": "assistant", "content": "a", "reasoning": "b"},
        *HELLO,
    ]
    with laneway.connect(socket) as client:
        result = client.chat(messages, think=True, **saying(A, CLOSE_THINK, B)).result()
    assert (result.reasoning, result.text) == ("a", "b")
    assert result.message.items() >= {"role": "assistant", "content": "b", "reasoning": "a"}.items()


def constraints(socket):
    with laneway.connect(socket) as client:
        assert json.loads(client.chat(HELLO, json_schema=CITY).result().text) == {"city": "Oslo"}
        assert client.chat(HELLO, regex="Rome|Milan").result().text in ("Rome", "Milan")
        assert client.chat(HELLO, grammar='root ::= "Rome"').result().text == "Rome"
        assert client.chat(HELLO, grammar='start: "Rome"').result().text == "Rome"


def tools(socket):
    offer = {"tools": [WEATHER], "parallel_tool_calls": False}
    with laneway.connect(socket) as client:
        for choice in (WEATHER, "required"):
            stream = client.chat(HELLO, tool_choice=choice, **offer, **saying())
            pieces = [piece for delta in stream for piece in delta.tool_calls]
            (call,) = stream.result().tool_calls
            assert (pieces[0].index, pieces[0].id, pieces[0].name) == (0, call.id, "weather")
            assert json.loads(call.function.arguments) == {"city": "Oslo"}
        answer = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        messages = [*HELLO, stream.result().message, answer]
        for choice in ("none", "auto"):
            result = client.chat(messages, tool_choice=choice, **offer, **saying(A)).result()
            assert (result.text, result.tool_calls) == ("a", [])


def logits(socket):
    with laneway.connect(socket) as client:
        deltas = list(client.generate("hello", temperature=0, **HELD | {"max_tokens": 12}))
    rows = [row for delta in deltas if delta.tokens for row in delta.logits]
    assert {(row.shape, row.dtype.name) for row in rows} == {((VOCABULARY,), "float32")}
    assert [row.argmax() for row in rows] == [token for delta in deltas for token in delta.tokens]


def score_and_tokenize(socket):
    with laneway.connect(socket) as client:
        model = client.status().model
        tokens = client.tokenize("hello", model=model)
        assert client.detokenize(tokens, model=model).endswith("hello")
        scores = client.score(tokens, model=model, priority="background")
        assert scores == client.score("hello")
        assert len(scores) == len(tokens) - 1


def status_and_cancel(socket):
    with laneway.connect(socket) as client, client.generate("hello", **HELD) as stream:
        next(stream)
        status = client.status()
        stream.cancel()
        assert stream.result().finish_reason == "cancelled"
    assert (status.ready, status.models[0].state, status.workers[0].ready) == (True, "ready", True)
    assert [lane.priority for lane in status.lanes] == ["normal"]
    assert status.totals.generated_tokens


def conversations(socket):
    with laneway.connect(socket) as client:
        talk = client.conversation("talk", system="Be brief.")
        assert talk.send("hello", **saying(A)).result().text == "a"
        copy = talk.fork("copy")
        talk.clear()
        assert [message["content"] for message in talk.history()] == ["Be brief."]
        assert [message["role"] for message in copy.history()] == ["system", "user", "assistant"]
        assert {talk.name, copy.name} <= set(client.conversations())
        talk.delete()
        copy.delete()
        assert not {"talk", "copy"} & set(client.conversations())


def controller(socket):
    wasm = Path(__file__).with_name("steer.wasm").read_bytes()
    with laneway.connect(socket) as client:
        uploaded = client.upload_controller(wasm)
        stream = client.generate("hello", controller=uploaded, controller_arg={"any": "JSON"})
        deltas, result = list(stream), stream.result()
    assert uploaded == hashlib.sha256(wasm).hexdigest()
    assert [(each.parent, each.text) for each in result.branches] == [(None, "acd"), (0, "bcd")]
    assert (result.storage, result.branches[0].log) == ({"x": b"hi"}, '{"any":"JSON"}')
    assert any(delta.backtrack and delta.erased for delta in deltas)


def errors(socket):
    with laneway.connect(socket) as client:
        for kind, code, call in [
            (laneway.InvalidRequest, "invalid_request", lambda: client.score([1, VOCABULARY])),
            (laneway.ContextExceeded, "context_exceeded", lambda: client.score("z" * 2049)),
            (laneway.InvalidRequest, "invalid_request", lambda: client.generate([999]).result()),
            (laneway.Unsupported, "unsupported", lambda: client.chat(HELLO, absent=1).result()),
            (laneway.Unavailable, "unavailable", lambda: laneway.connect(f"{socket}.absent")),
        ]:
            error = error_of(call)
            assert isinstance(error, kind), error
            assert error.code == code


def async_client(socket):
    async def use():
        async with laneway.connect_async(socket) as client:
            stream = await client.generate("hello", **saying(A, B))
            assert "".join([delta.text async for delta in stream]) == "ab"
            async with client.chat(HELLO, **saying(A)) as stream:
                assert (await stream.result()).text == "a"
                await stream.cancel()
            assert await client.detokenize([A]) == "a"
            assert len(await client.score("he")) == len(await client.tokenize("he")) - 1
            talk = await client.conversation("async")
            await talk.send("hello", **saying(A)).result()
            assert len(await talk.history()) == 2
            await talk.delete()
        client = await laneway.connect_async(socket)
        assert (await client.status()).ready
        await client.close()

    asyncio.run(use())


def resume(socket, interrupt):
    """`interrupt` ends the connection while the stream is open, and returns when it may go on."""
    options = HELD | {"think": True, "logit_bias": dict.fromkeys([A, B, C], 50), "temperature": 2}
    with laneway.connect(socket, reconnect_s=90) as client:
        wanted = client.chat(HELLO, **options | {"logits": False}).result()
        stream = client.chat(HELLO, **options)
        tokens = list(next(stream).tokens)
        interrupt()
        tokens += [token for delta in stream for token in delta.tokens]
        result = stream.result()
    assert (tokens, result.reasoning, result.text) == (wanted.tokens, wanted.reasoning, wanted.text)


USES = [
    generate,
    sampler_chain,
    stops,
    chat,
    constraints,
    tools,
    logits,
    score_and_tokenize,
    status_and_cancel,
    conversations,
    controller,
    errors,
    async_client,
]

if __name__ == "__main__":
    _, name, path = sys.argv
    if name == "resume":
        resume(path, lambda: input("The stream is open.\n"))
    else:
        globals()[name](path)
