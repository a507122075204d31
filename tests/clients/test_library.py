import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import laneway
from tests.support.daemons import ENDLESS, REAL_MODEL, until

OPTIONS = {"max_tokens": 10, "temperature": 1.0, "ignore_eos": True}


def test_importing_the_client_is_light():
    code = "import laneway, sys; laneway.connect; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "laneway" in loaded
    assert not {
        "asyncio",
        "numpy",
        "tokenizers",
        "typer",
        "uvloop",
        "laneway_daemon",
        "laneway_engine",
    } & set(loaded)


def test_with_no_daemon_the_error_says_what_to_do(tmp_path):
    with pytest.raises(laneway.Unavailable, match="start one with `laneway serve`"):
        laneway.connect(tmp_path / "s")


def test_the_socket_can_come_from_the_environment(real_daemon, monkeypatch):
    monkeypatch.setenv("LANEWAY_SOCKET", str(real_daemon.socket))
    with laneway.connect() as client:
        assert client.status().pid == real_daemon.process.pid


def test_a_socket_in_the_environment_may_start_from_home(real_daemon, monkeypatch):
    monkeypatch.setenv("HOME", str(real_daemon.socket.parent))
    monkeypatch.setenv("LANEWAY_SOCKET", f"~/{real_daemon.socket.name}")
    with laneway.connect() as client:
        assert client.status().pid == real_daemon.process.pid


def test_threads_share_one_client(client):
    def reply(seed):
        return "".join(delta.text for delta in client.generate("Once", seed=seed, **OPTIONS))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(reply, range(8))) == list(map(reply, range(8)))


def test_closing_the_client_ends_its_streams_in_every_thread(real_daemon, client):
    closing = real_daemon.connect()
    stream = closing.generate("Once", **ENDLESS)
    next(stream)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(stream.result)
        closing.close()
        assert waiting.result().finish_reason == "cancelled"
    until(lambda: not client.status().lanes)
    with pytest.raises(laneway.Unavailable, match="closed"):
        closing.status()


def test_the_async_client_mirrors_the_blocking_one(real_daemon, client):
    messages = [{"role": "user", "content": "Hello"}]

    async def scenario():
        async with laneway.connect_async(real_daemon.socket) as mirror:
            stream = mirror.generate("Once", seed=1, logits=True, **OPTIONS)
            chat = await mirror.chat(messages, seed=1, **OPTIONS)
            assert [d async for d in stream] == list(client.generate("Once", seed=1, **OPTIONS))
            assert (await chat.result()).text == client.chat(
                messages, seed=1, **OPTIONS
            ).result().text
            tokens = await mirror.tokenize("naïve 🙂")
            assert (tokens, await mirror.detokenize(tokens)) == (
                client.tokenize("naïve 🙂"),
                "naïve 🙂",
            )
            assert await mirror.score(tokens) == client.score(tokens)
            with pytest.raises(laneway.InvalidRequest, match="prompt"):
                await mirror.generate([10**6])

            talk = await mirror.conversation("async", system="S")
            await talk.send("Hello", **OPTIONS).result()
            fork = await talk.fork("async copy")
            await talk.clear()
            assert (len(await fork.history()), len(await talk.history())) == (3, 1)
            await fork.delete()
            assert {"async", "async copy"} & set(await mirror.conversations()) == {"async"}

    asyncio.run(scenario())


def test_cancelling_a_task_stops_its_work(real_daemon):
    async def scenario():
        async with laneway.connect_async(real_daemon.socket) as client:

            async def consume():
                async with client.generate("Once", **ENDLESS) as stream:
                    await stream.result()

            for work in (consume(), client.score(list(range(8000)))):
                task = asyncio.create_task(work)
                while not (await client.status()).lanes:
                    pass
                task.cancel()
                await asyncio.wait([task])
                assert (await client.status()).lanes == []

    asyncio.run(scenario())


def test_a_client_that_nobody_holds_is_closed_but_a_stream_holds_it(real_daemon):
    before = set(threading.enumerate())
    stream = real_daemon.connect().generate("Once", **OPTIONS)
    (thread,) = set(threading.enumerate()) - before
    assert len(stream.result().tokens) == 10
    del stream
    thread.join()


def test_another_models_name_is_refused(client):
    assert client.tokenize("a", model=REAL_MODEL) == client.tokenize("a")
    with pytest.raises(laneway.ModelNotFound, match=REAL_MODEL):
        client.generate("a", model="a/larger-model").result()


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"top_k": 2.5}, "top_k"),  # the client finds it
        ({"stop_tokens": [10**6]}, "stop_tokens"),  # the daemon does
        ({"regex": "("}, "regex"),  # the text process does
        ({"colour": "red"}, "colour"),
    ],
)
def test_an_error_carries_the_field_at_fault(client, options, field):
    with pytest.raises(laneway.Error) as caught:
        client.generate("Hello", **options).result()
    assert caught.value.field == field


def test_an_error_of_no_one_field_carries_none(client):
    with pytest.raises(laneway.InvalidRequest) as caught:
        client.conversation("kept").fork("kept")
    assert caught.value.field is None
