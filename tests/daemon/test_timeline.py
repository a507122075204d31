"""The feed behind the page's timeline, and the page's files."""

import asyncio
import json
import re
import signal
from contextlib import ExitStack, aclosing, closing, contextmanager
from http.client import HTTPConnection

import pytest

from laneway_abi.errors import ShuttingDown
from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol.records import Totals
from laneway_daemon.observe.timeline import (
    BACKLOG_UPDATES,
    LISTED_WAITING,
    MAX_WATCHERS,
    Timeline,
)
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.scheduler import Scheduler
from tests.support.daemons import ANY_PORT, Daemons, until

KEY = "3f9c1e7a5b2d48c6a0e1"
SIGNED = {"Authorization": f"Bearer {KEY}"}
SECRET = "xyzzy"
# Unread, its ring of logits fills, so it stays until it is cancelled.
HELD = {"max_tokens": 4000, "ignore_eos": True, "priority": "background", "logits": True}


@pytest.fixture(scope="module")
def daemon(tiny_model, cache_dir, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEY)
    keys.chmod(0o600)
    with Daemons(tiny_model, cache_dir) as daemons:
        yield daemons.start(http=ANY_PORT, lanes=1, api_key_file=keys, speculate="off")


class Feed:
    def __init__(self, response):
        self.response, self.updates = response, []

    def read_until(self, condition):
        while not (self.updates and condition(self.updates[-1])):
            line, blank = self.response.readline(), self.response.readline()
            assert (line[:6], blank) == (b"data: ", b"\n")
            self.updates.append(json.loads(line[6:]))
        return self.updates[-1]

    def stays(self, priority):
        """Of the only request of that priority, each with all its steps."""
        stays = []
        for update in self.updates:
            for request in (r for r in update["requests"] if r["priority"] == priority):
                for stay in request["stays"]:
                    lasted = stays and "ended_ms" not in stays[-1]
                    earlier = stays.pop()["steps"] if lasted else []
                    stays.append(stay | {"steps": earlier + stay.get("steps", [])})
        return stays


@contextmanager
def watching(daemon):
    with closing(HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/timeline", headers=SIGNED)
        with connection.getresponse() as response:
            yield Feed(response)


def present(update):
    return [r["stays"][-1]["place"] for r in update["requests"] if "ended_ms" not in r["stays"][-1]]


def tokens(stays, kind):
    return sum(s["tokens"] for stay in stays for s in stay["steps"] if s["kind"] == kind)


def test_the_feed_shows_a_chat_taking_the_lane_of_background_work(daemon):
    with watching(daemon) as feed, daemon.connect() as client:
        first = feed.read_until(bool)
        assert first["workers"] == [{"worker": 0, "model": client.status().model, "lanes": 1}]
        with client.generate(f"{SECRET} " * 9, **HELD) as agent:
            next(agent)
            body = {"prompt": SECRET, "max_tokens": 5, "ignore_eos": True}
            usage = daemon.http(
                "/v1/completions", body, x_laneway_priority="interactive", **SIGNED
            )[2]["usage"]
            for _ in range(500):  # more than its ring held, so it has had the lane again
                next(agent)
        feed.read_until(lambda update: update["requests"] and not present(update))

    agent, chat = feed.stays("background"), feed.stays("interactive")
    assert [stay["place"] for stay in agent] == ["queued", "lane", "preempted", "lane"]
    assert [stay["place"] for stay in chat] == ["queued", "lane"]
    assert agent[1]["lane"] == chat[1]["lane"] == 0
    assert agent[2]["began_ms"] == chat[1]["began_ms"] < chat[1]["ended_ms"] <= agent[3]["began_ms"]
    assert (tokens(chat, "prefill"), tokens(chat, "decode")) == (usage["prompt_tokens"], 4)
    words = set(re.findall(r'": "([^"]*)"', json.dumps(feed.updates)))
    assert words == {first["workers"][0]["model"], "background", "interactive"} | {
        *("queued", "lane", "preempted", "prefill", "decode")
    }


def test_a_new_watcher_is_told_of_work_under_way_and_of_a_workers_death(daemon):
    with daemon.connect() as client, client.generate("a", **HELD) as agent:
        next(agent)
        with watching(daemon) as feed:
            assert present(feed.read_until(bool)) == ["lane"]
            daemon.signal_worker()
            feed.read_until(lambda update: present(update) == ["preempted"])


def test_watchers_are_limited_and_one_that_leaves_frees_its_place(daemon):
    def admitted():
        with watching(daemon) as feed:
            return feed.response.status == 200

    with ExitStack() as stack:
        for _ in range(MAX_WATCHERS):
            assert stack.enter_context(watching(daemon)).response.status == 200
        status, _, body = daemon.http("/timeline", **SIGNED)
    assert (status, body["error"]["code"]) == (429, "overloaded")
    assert f"{MAX_WATCHERS} clients are watching" in body["error"]["message"]
    until(admitted)


def test_the_feed_needs_a_key_and_the_files_do_not(daemon):
    assert daemon.http("/timeline")[0] == daemon.http(f"/timeline?key={KEY}")[0] == 401
    assert daemon.http("/", method="HEAD")[::2] == (200, "")
    status, headers, page = daemon.http("/")
    assert (status, headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    links = re.findall(r'(?:src|href)="([^"#]+)"', page)
    assert {daemon.http(f"/{link}")[0] for link in links} == {200}


@pytest.mark.parametrize("name", ["absent.js", "..%2Fpage.py", "../page.py", "%00"])
def test_only_the_pages_own_files_are_served(daemon, name):
    status, _, body = daemon.http(f"/static/{name}")
    assert (status, body["error"]["code"]) == (404, "not_found")


def test_shutdown_ends_the_feed_and_does_not_wait_for_it(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT, drain_timeout=3600)
    with watching(daemon) as feed:
        feed.read_until(bool)
        daemon.process.send_signal(signal.SIGTERM)
        feed.response.read()  # raises if the stream is cut rather than ended
        assert daemon.process.wait() == 0
    assert "Traceback" not in daemon.log


def enqueue(scheduler, timeline):
    job = Job(LaneSettings(prompt_tokens=1, max_tokens=1), "normal", "client", "domain", 0.0)
    job.append([1])
    scheduler.add(job)
    timeline.moved()
    return job


@pytest.fixture
def followed():
    scheduler, timeline = Scheduler(Totals()), Timeline()
    timeline.follow(scheduler, 0, "model")
    return scheduler, timeline


class CountingLoop(asyncio.SelectorEventLoop):
    timers = 0

    def call_at(self, *arguments, **options):
        self.timers += 1
        return super().call_at(*arguments, **options)


def test_no_timer_runs_while_nobody_watches_or_nothing_happens(followed):
    scheduler, timeline = followed

    async def watch():
        loop = asyncio.get_running_loop()
        scheduler.remove(enqueue(scheduler, timeline))
        async with aclosing(timeline.watch()) as updates:
            assert ((await anext(updates)).requests, loop.timers) == ([], 0)
            enqueue(scheduler, timeline)
            enqueue(scheduler, timeline)
            assert (len((await anext(updates)).requests), loop.timers) == (2, 1)
        enqueue(scheduler, timeline)
        assert loop.timers == 1

    with asyncio.Runner(loop_factory=CountingLoop) as runner:
        runner.run(watch())


def test_a_slow_watcher_loses_old_updates_and_a_long_queue_is_only_counted(followed):
    scheduler, timeline = followed

    async def watch():
        async with aclosing(timeline.watch()) as slow:
            await anext(slow)
            for _ in range(100):
                enqueue(scheduler, timeline)
                async with aclosing(timeline.watch()) as other:  # whose arrival makes an update
                    await anext(other)
            return [await anext(slow) for _ in range(BACKLOG_UPDATES)]

    updates = asyncio.run(watch())
    assert [update.waiting for update in updates] == list(range(101 - BACKLOG_UPDATES, 101))
    assert len(updates[-1].requests) == LISTED_WAITING


def test_a_closed_timeline_refuses_watchers(followed):
    _, timeline = followed
    timeline.close()
    with pytest.raises(ShuttingDown, match="shutting down"):
        asyncio.run(anext(timeline.watch()))
