"""The loop that restarts a child process, on a fake clock."""

import asyncio

import pytest

from laneway_daemon.restarts import ChildDied, RestartLoop


@pytest.fixture
def waits(monkeypatch):
    async def sleep(seconds):
        waits.append(seconds)

    waits = []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return waits


def run(loop, script):
    """Make one attempt for each letter: d dies, p makes progress and dies, and s succeeds."""
    letters = iter(script)

    async def attempt():
        if (letter := next(letters)) == "s":
            return "done"
        if letter == "p":
            loop.note_progress()
        raise ChildDied("was killed")

    return asyncio.run(loop.run(attempt))


def test_the_first_restart_is_immediate_and_later_ones_back_off_until_there_is_progress(waits):
    loop = RestartLoop("a child")
    assert (run(loop, "d" * 10 + "pds"), loop.restarts) == ("done", 12)
    assert waits == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10, 0.1]


def test_only_deaths_without_progress_use_up_the_attempts(waits):
    assert run(RestartLoop("a child", attempts=3), "ddpdpds") == "done"
    with pytest.raises(ChildDied, match="was killed"):
        run(RestartLoop("a child", attempts=3), "pdds")
