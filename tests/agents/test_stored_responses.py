"""Stored responses, references to their items, and custom tools."""

import asyncio
import random
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from laneway_daemon.store import responses
from laneway_daemon.store.responses import ResponseStore, StoredResponse
from tests.support.daemons import ANY_PORT, until
from tests.support.dialects import openai_client, strictly
from tests.support.scripted import HI, LETTERS

ASK = {"model": "any", "max_output_tokens": 20, "extra_body": LETTERS}
NEXT = {"role": "user", "content": "next"}


@pytest.fixture
def api(daemon):
    return openai_client(daemon).responses


def outcome(response):
    return response.output_text, response.usage.input_tokens


def test_a_previous_response_brings_its_input_and_output_and_not_its_instructions(api):
    first = api.create(input="hi", instructions="Rules", reasoning={"effort": "low"}, **ASK)
    output = [item.to_dict() for item in first.output]
    assert [item["type"] for item in output] == ["reasoning", "message"]
    spelt_out = api.create(input=[HI, *output, NEXT], store=False, **ASK)
    second = api.create(input="next", previous_response_id=first.id, **ASK)
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    referring = api.create(input=[HI, *references, NEXT], **ASK)
    assert outcome(second) == outcome(referring) == outcome(spelt_out)
    assert (second.previous_response_id, api.retrieve(second.id)) == (first.id, second)

    api.delete(first.id)
    third = api.create(input="next", previous_response_id=second.id, **ASK)
    whole = [HI, *output, NEXT, second.output[0].to_dict(), NEXT]
    assert outcome(third) == outcome(api.create(input=whole, **ASK))
    for gone in (first.id, spelt_out.id):
        for call in (api.retrieve, api.delete):
            with pytest.raises(openai.NotFoundError):
                call(gone)
        with pytest.raises(openai.BadRequestError, match=r"previous_response_id: .* not stored"):
            api.create(input="next", previous_response_id=gone, **ASK)


def test_reasoning_is_streamed_as_a_summary_too_and_a_stream_is_stored(api):
    stream = [
        strictly(ResponseStreamEvent, it)
        for it in api.create(input="hi", reasoning={"effort": "low"}, stream=True, **ASK)
    ]
    summary = "".join(
        it.delta for it in stream if it.type == "response.reasoning_summary_text.delta"
    )
    stored = strictly(Response, api.retrieve(stream[0].response.id))
    assert (len(summary), stored) == (15, stream[-1].response)
    assert stored.output[0].summary[0].text == stored.output[0].content[0].text == summary


@pytest.mark.long
def test_a_response_is_private_to_its_key_and_outlasts_the_daemon(daemons, model, tmp_path):
    (tmp_path / "keys").write_text("mine\ntheirs\n")
    daemon = daemons.start(model=model, http=ANY_PORT, api_key_file=tmp_path / "keys")
    first = openai_client(daemon, "mine").responses.create(input="hi", **ASK)
    theirs, reference = openai_client(daemon, "theirs").responses, {"id": first.output[0].id}
    for call in (
        lambda: theirs.retrieve(first.id),
        lambda: theirs.delete(first.id),
        lambda: theirs.create(input="hi", previous_response_id=first.id, **ASK),
        lambda: theirs.create(input=[HI, reference, NEXT], **ASK),
    ):
        with pytest.raises(openai.APIStatusError, match="stored"):
            call()
    for changes, is_kept in (({}, True), ({"response_mb": 0}, False)):
        daemon.kill()
        daemon.launch(**changes).wait_ready()
        until(lambda starts=3 - is_kept: daemon.log.count("http://") == starts)
        assert (daemon.http(f"/v1/responses/{first.id}", x_api_key="mine")[0] == 200) == is_kept
    assert (daemon.state_dir / "responses.sqlite3").stat().st_mode & 0o777 == 0o600
    assert (
        openai_client(daemon, "mine").responses.create(input="hi", **ASK).to_dict()["store"]
        is False
    )


def test_the_store_is_bounded_in_size_for_each_owner_and_in_age(tmp_path, monkeypatch):
    chance, clock = random.Random(1), [1000.0]
    monkeypatch.setattr(responses, "time", SimpleNamespace(time=lambda: clock[0]))

    async def kept(store, owner, *names):
        return [name for name in names if await store.get(owner, name)]

    async def main():
        store = ResponseStore(tmp_path, longest_s=60, most_bytes=3500)
        for owner, name in (("other", "o"), *(("one", name) for name in "abcde")):
            clock[0] += 1
            store.put(owner, StoredResponse({"id": name}, [{"text": chance.randbytes(800).hex()}]))
            assert await kept(store, owner, name) == [name]
        assert await kept(store, "one", *"abcde") + await kept(store, "other", "o") == [*"cdeo"]
        clock[0] += 59
        assert await kept(store, "one", *"abcde") == ["e"]
        await store.close()
        store = ResponseStore(tmp_path, longest_s=60, most_bytes=3500)
        await asyncio.sleep(0)
        await store.close()

    asyncio.run(main())
    with closing(sqlite3.connect(tmp_path / "responses.sqlite3")) as db:
        assert db.execute("SELECT id FROM responses").fetchall() == [("e",)]


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [
        ("regex", r'^"\d{3}/\n[ab]$', r'"\d{3}/\n[ab]'),
        (
            "lark",
            'start: "*** Begin" LF line~2\nline: "+" /["\\\\]{3}/ LF\n%import common.LF',
            r'\*\*\* Begin\n(\+["\\]{3}\n){2}',
        ),
    ],
)
def test_a_custom_tools_text_follows_its_grammar(api, syntax, definition, pattern):
    stated = {"type": "grammar", "syntax": syntax, "definition": definition}
    ask = {
        "model": "any",
        "tools": [{"type": "custom", "name": "patch", "format": stated}],
        "reasoning": {"effort": "none"},
    }
    forced = {"tool_choice": {"type": "custom", "name": "patch"}, "extra_body": {"seed": 1}}
    stream = [
        strictly(ResponseStreamEvent, it)
        for it in api.create(input="hi", stream=True, **ask, **forced)
    ]
    (call,) = (response := stream[-1].response).output
    assert (call.type, call.name, bool(re.fullmatch(pattern, call.input))) == (
        "custom_tool_call",
        "patch",
        True,
    )
    assert [it.delta for it in stream if it.type.endswith(".delta")] == [call.input]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    later = api.create(input=[result], previous_response_id=response.id, max_output_tokens=1, **ask)
    assert (
        later.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens - 2
    )  # its tags
