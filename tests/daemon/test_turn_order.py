"""One conversation's turns keep their order, across the daemon's death too."""

import asyncio
import signal

import pytest

from laneway_daemon.serving import turn_order
from laneway_daemon.serving.turn_order import TurnOrder
from tests.support.daemons import until


def turn(name):
    options = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    return {"conversation": "c", "turn_id": name, "message": name, "options": options}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_an_interrupted_turn_goes_before_a_waiting_one_that_reconnects_sooner(
    daemons, tiny_model, stop
):
    daemon = daemons.start(model=tiny_model, drain_timeout=0)
    with daemon.connect() as client:
        client.conversation("c")
    daemon.signal_worker(signal.SIGSTOP)  # so that the first turn cannot end
    with daemon.raw() as first, daemon.raw() as second:
        first.send(type="turn", id=1, **turn("first"))
        resume = {"ticket": first.read()["ticket"], "reply": [], "characters": 0}
        second.send(type="turn", id=1, **turn("second"))
        until(lambda: (status := daemon.status()).queued + len(status.lanes) == 2)
        daemon.process.send_signal(stop)
        daemon.process.wait()

    daemon.launch()
    with daemon.connect(wait_s=60) as client, daemon.raw() as second, daemon.raw() as first:
        second.send(type="turn", id=1, **turn("second"))
        until(lambda: client.status().queued)
        first.send(type="turn", id=1, resume=resume, **turn("first"))
        for raw in (first, second):
            raw.read_until("finished")
        history = client.conversation("c").history()
    assert [message["content"] for message in history[::2]] == ["first", "second"]
    assert not list(daemon.state_dir.glob("running-turns-*/*"))


def test_waiting_turns_go_on_in_order_if_the_interrupted_one_never_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(turn_order, "RESUME_GRACE_S", 0.05)
    taken = []

    async def take(order, conversation, turn_id):
        async with order.hold("uid:0", conversation, turn_id):
            taken.append(turn_id)

    async def main():
        async with (dying := TurnOrder(tmp_path)).hold("uid:0", "c", "lost"):
            dying.close()
        order = TurnOrder(tmp_path)
        await asyncio.gather(take(order, "c", "a"), take(order, "c", "b"), take(order, "d", "free"))

    asyncio.run(main())
    assert taken == ["free", "a", "b"]
