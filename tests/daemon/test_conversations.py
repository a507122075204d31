import asyncio
import os
import resource
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

import laneway
from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol import requests as r
from laneway_daemon.store.database import Database
from laneway_daemon.store.requests import answer_store_request
from tests.support.daemons import ENDLESS

SHORT = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
STORE = "conversations.sqlite3"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def daemon(daemons, tiny_model):
    return daemons.start(model=tiny_model)


def test_a_turn_is_a_chat_on_the_history_and_reuses_its_prefix(client):
    talk = client.conversation("notes", system="Be brief.")
    first = talk.send("Remember 41.", temperature=0, max_tokens=12).result()
    history = talk.history()
    assert history == [
        {"role": "system", "content": "Be brief."},
        user("Remember 41."),
        assistant(first.text),
    ]
    second = talk.send("Which number?", **SHORT).result()
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + len(first.tokens) - 1
    assert second.tokens == client.chat([*history, user("Which number?")], **SHORT).result().tokens


def test_fork_clear_and_delete(client):
    name = "'); DROP TABLE messages; -- é/.."
    talk = client.conversation(name, system="S")
    talk.send("one", **SHORT).result()
    history, fork = talk.history(), talk.fork("copy")
    fork.send("two", **SHORT).result()
    assert (client.conversation(name).history(), fork.history()[:3], len(fork.history())) == (
        history,
        history,
        5,
    )
    with pytest.raises(laneway.InvalidRequest, match="already a conversation 'copy'"):
        talk.fork("copy")
    talk.clear()
    assert talk.history() == history[:1]
    assert client.conversation(name, system="T").history() == [{"role": "system", "content": "T"}]
    talk.delete()
    assert (name in client.conversations(), len(fork.history())) == (False, 5)
    with pytest.raises(laneway.InvalidRequest, match="there is no conversation"):
        talk.send("three").result()


def test_turns_sent_together_run_in_order(client):
    talk = client.conversation("together")
    streams = [talk.send(text, **SHORT) for text in "abc"]
    replies = [stream.result().text for stream in streams]
    history = talk.history()
    assert history == [
        m
        for text, reply in zip("abc", replies, strict=True)
        for m in (user(text), assistant(reply))
    ]
    assert client.chat(history[:-1], **SHORT).result().text == replies[-1]


def test_a_failed_or_cancelled_turn_leaves_no_trace(client):
    talk = client.conversation("traceless")
    with pytest.raises(laneway.ContextExceeded):
        talk.send("word " * 9000).result()
    with talk.send("go on", **ENDLESS) as stream:
        next(stream)
    assert (stream.result().finish_reason, talk.history()) == ("cancelled", [])

    stream = talk.send("go on", max_tokens=100, ignore_eos=True)
    next(stream)
    talk.clear()
    with pytest.raises(laneway.InvalidRequest, match="changed during this turn"):
        stream.result()
    assert talk.history() == []


@pytest.mark.long
def test_a_turn_that_outlives_the_daemon_is_stored_once(daemons):
    daemon = daemons.start()
    with daemon.connect() as client:
        talk, options = client.conversation("c"), SHORT | {"max_tokens": 150}
        stream = talk.send("hello", **options)
        next(stream)
        daemon.kill()
        daemon.launch()
        text = stream.result().text
        assert client.status().totals.requests == 1
        assert text == client.chat([user("hello")], **options).result().text
        assert talk.history() == [user("hello"), assistant(text)]


def test_a_stored_turn_replays_its_result_even_under_other_weights(daemon):
    turn = {
        "type": "turn",
        "id": 2,
        "conversation": "c",
        "turn_id": "t",
        "message": "hi",
        "options": SHORT | {"logprobs": 1},
    }
    with daemon.raw() as raw:
        raw.send(type="open_conversation", id=1, conversation="c")
        raw.read()
        raw.send(**turn)
        started, *chunks, finished = raw.read_until("finished")
    chunks.append(finished["last"])
    daemon.kill()
    with daemon.launch(weights="q4").wait_ready().raw() as raw, daemon.connect() as client:
        for delivered in (5, 0):
            had, missing = chunks[:delivered], chunks[delivered:]
            resume = {
                "ticket": started["ticket"],
                "reply": [c["tokens"][0] for c in had],
                "characters": sum(len(c["text"]) for c in had),
            }
            raw.send(**turn, resume=resume if delivered else None)
            replay = raw.read_until("finished")[-1]
            assert replay["last"]["text"] == "".join(chunk["text"] for chunk in missing)
            assert replay["last"]["logprobs"] == [chunk["logprobs"][0] for chunk in missing]
            assert replay["usage"] == finished["usage"]
        assert (len(client.conversation("c").history()), client.status().totals.requests) == (2, 0)


def test_conversations_are_private_to_their_owner(tmp_path):
    async def scenario():
        database = Database(tmp_path / STORE)

        def ask(owner, request):
            return answer_store_request(request, owner, database)

        await ask("uid:1", r.OpenConversation(0, "diary", "secret"))
        assert (await ask("uid:2", r.ListConversations(0))).names == []
        for request in (
            r.GetHistory(0, "diary"),
            r.ForkConversation(0, "diary", "mine", "f"),
            r.ClearConversation(0, "diary"),
        ):
            with pytest.raises(InvalidRequest, match="there is no conversation"):
                await ask("uid:2", request)
        await ask("uid:2", r.OpenConversation(0, "diary", "other"))
        await ask("uid:2", r.DeleteConversation(0, "diary"))
        for _ in range(2):  # as after a reconnection
            await ask("uid:1", r.ForkConversation(0, "diary", "copy", "f"))
        assert (await ask("uid:1", r.GetHistory(0, "copy"))).messages == [
            r.Message("system", "secret")
        ]
        await database.close()

    asyncio.run(scenario())
    assert stat.S_IMODE((tmp_path / STORE).stat().st_mode) == 0o600


def test_the_owner_is_the_peers_unix_user(daemon):
    with daemon.connect() as client:
        client.conversation("c")
    with closing(sqlite3.connect(daemon.state_dir / STORE)) as store:
        assert store.execute("SELECT owner FROM conversations").fetchall() == [
            (f"uid:{os.getuid()}",)
        ]


def test_a_full_disk_is_a_clear_error_and_destroys_nothing(daemon):
    with daemon.connect() as client:
        talk = client.conversation("c")
        talk.send("one", **SHORT).result()
        history = talk.history()
        before = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1024, before[1]))
        with pytest.raises(laneway.Unavailable, match=r"conversation store .* cannot be used"):
            talk.send("two", **SHORT).result()
        assert talk.history() == history
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, before)
        talk.send("two", **SHORT).result()
        assert len(talk.history()) == 4


def test_a_damaged_foreign_or_newer_store_is_refused_and_left_as_it_is(daemon):
    path, released = daemon.state_dir / STORE, Path(__file__).parents[1] / "fixtures/store-v1.sql"
    daemon.state_dir.mkdir()

    def write(script):
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as store:
            store.executescript(script)

    with daemon.connect() as client:
        for prepare, message in [
            (lambda: path.write_bytes(b"no database at all " * 99), "not a database"),
            (lambda: write("CREATE TABLE recipes (name)"), "another program's database"),
            (lambda: write(released.read_text() + "PRAGMA user_version = 2;"), "has format 2"),
            (lambda: (write(released.read_text()), os.truncate(path, 5000)), "malformed"),
        ]:
            prepare()
            before = path.read_bytes()
            with pytest.raises(laneway.Unavailable, match=message):
                client.conversation("c")
            assert path.read_bytes() == before
        assert client.generate("hello", **SHORT).result().tokens


def test_a_store_of_format_1_opens_whole(daemon):
    daemon.state_dir.mkdir()
    with closing(sqlite3.connect(daemon.state_dir / STORE)) as store:
        script = (Path(__file__).parents[1] / "fixtures/store-v1.sql").read_text()
        store.executescript(script.replace("uid:1000", f"uid:{os.getuid()}"))
    with daemon.connect() as client, daemon.raw() as raw:
        history = client.conversation("notes").history()
        raw.send(type="turn", id=1, conversation="notes", turn_id="first", message="")
        started, finished = raw.read_until("finished")
    assert history == [
        {"role": "system", "content": "Be brief."},
        user("What is the capital of France?"),
        assistant("The capital of France is Paris."),
    ]
    assert (started["ticket"]["seed"], finished["last"]["text"]) == (7, history[-1]["content"])
