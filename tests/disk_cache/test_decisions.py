"""What is read, kept and given back is decided here, on the simulation and with a fake copier."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from laneway_abi.processes.copies import Copied, Piece
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.disk_cache.entries import ANYONE, NO_PARENT, Entry
from laneway_daemon.disk_cache.index import DiskIndex
from laneway_daemon.disk_cache.reader import Reader
from laneway_daemon.disk_cache.saver import Saver
from laneway_daemon.workers import shedding
from tests.support.simulation import World


def add_prompt(index, name, pages, *, weight=8, used_s=0.0, after=None):
    entries = [after] if after else []
    for page in range(pages):
        piece = Piece(f"{name}{page}".encode().ljust(20), 32 * (len(entries) + 1))
        entry = Entry(piece, entries[-1].piece.name if entries else NO_PARENT, 100, is_written=True)
        entry.use(ANYONE, weight, used_s)
        index.add(entry)
        entries.append(entry)
    return entries[-pages:]


def test_the_least_valuable_go_first_and_from_their_ends():
    index = DiskIndex(1200)
    chat = add_prompt(index, "chat", 4, weight=64)
    old = add_prompt(index, "old", 4, after=chat[1])
    new = add_prompt(index, "new", 4, used_s=500)
    assert index.evict(600) == []
    index.limit_bytes = 710
    assert index.evict(600) == [*old[::-1], new[3], new[2]]
    (batch,) = add_prompt(index, "batch", 1, weight=1, used_s=600)
    index.limit_bytes = 600
    assert (index.evict(600, batch), index.size_bytes) == ([], 700)


def test_a_files_name_gives_its_entry_back_and_fits_however_many_have_used_it():
    entry = Entry(Piece(random.Random(0).randbytes(20), 2**31, is_state=True), NO_PARENT)
    for user in range(12):
        entry.use(f"{user:014x}", 64, 5.0)
        again = Entry.from_file(entry.file_name, 1, 5.0)
        assert (again.piece, again.users, again.weight) == (entry.piece, entry.users, 64)
        assert len(entry.file_name) <= 255
    assert entry.users == {ANYONE}
    name = entry.file_name
    for at in range(len(name)):
        assert not Entry.from_file(name[:at] + chr(ord(name[at]) ^ 1) + name[at + 1 :], 1, 5.0)


def test_a_lane_that_reads_holds_up_no_other_and_gives_way_to_a_chat():
    world = World(lanes=2, has_disk=True)
    scheduler, world.read_rate = world.schedulers[0], 0
    scheduler.worth_reading = lambda job, cached: 96 * (job.length > 96 > cached)
    reading, twin = (world.submit([1] * 100, 5) for _ in range(2))
    other = world.submit(world.words(20), 5)
    world.run(until=lambda: other not in world.live)
    assert (reading.generated, scheduler.runnable_jobs) == (0, [])
    chats = [world.submit(world.words(20), 5, "interactive") for _ in range(2)]
    world.run(until=lambda: all(chat.generated for chat in chats))
    assert world.totals.preemptions == 1
    world.read_rate = 1
    world.run()
    world.check()
    assert twin.cached_tokens >= 96 >= world.totals.disk_cached_tokens


def test_a_long_read_does_not_count_as_starving():
    world = World(lanes=1, has_disk=True)
    world.schedulers[0].worth_reading = lambda job, cached: 96 * (job.length > 96)
    world.read_rate = 0
    world.submit([1] * 100, 5, "background")
    for world.now_s in (0, 11, 22, 33):
        world.workers[0].advance()
    chat = world.submit(world.words(20), 5, "interactive")
    world.run(until=lambda: chat.generated, limit=5)


def test_a_job_whose_reads_kill_the_worker_is_computed_in_the_end():
    world = World(has_disk=True)
    (worker,), job = world.workers, world.submit([1] * 100, 5)
    worker._worth_reading, world.read_rate = lambda job, cached: 96, 0
    for _ in range(4):
        worker.kill()
        worker.advance()
    world.run()
    world.check()
    assert job.cached_tokens == 0


class SlowCopier:
    """It writes nothing, and says that each file takes so long to read."""

    def __init__(self, seconds):
        self.seconds = seconds

    async def copy(self, way, sequence, entries, fds):
        if way == "read" and self.seconds is None:
            await asyncio.Future()
        return Copied(len(fds), "", (self.seconds or 0) * len(fds), 0)


@pytest.mark.parametrize(("file_s", "read"), [(0.001, 1024), (1.0, 512), (None, 0)])
def test_a_disk_is_read_only_while_that_beats_computing(tmp_path, caplog, file_s, read):
    async def main():
        world, cache, copier = World(page_tokens=32), DiskCache(tmp_path, 10**9), SlowCopier(file_s)
        (worker,), prompt = world.workers, world.words(1030)
        scheduler, info = worker.scheduler, worker.engine.info
        reader, record = Reader(cache, copier, scheduler, info, 0.2), worker._record
        worker._record = lambda event: (reader.record_step(event), record(event))
        assert await cache.is_on()
        world.cached_tokens(prompt)
        worker.advance()
        saver = Saver(cache, copier, scheduler.lane_table, info, lambda: False, lambda: True)
        saving = asyncio.create_task(saver.run())
        await saver.catch_up()
        saving.cancel()

        worker.kill()
        worker.start()
        scheduler.worth_reading, world.read_rate = reader.worth_reading, 0
        job = world.submit(prompt, 1)
        worker.advance()
        await reader.read(*worker.reads)
        assert (job.disk_cached_tokens, reader.worth_reading(job, read)) == (read, 0)
        assert caplog.text.count("does not answer") == (file_s is None)
        await cache.close()

    asyncio.run(main())


def test_prefixes_go_when_they_are_old_or_memory_is_short(monkeypatch):
    async def check():
        before = len(checks)
        while len(checks) < before + 1 and has_work.is_set():
            await asyncio.sleep(0)
        worker.advance()
        return worker.scheduler.lane_table.pages.used

    async def main():
        task = asyncio.create_task(shedding.shed_prefixes([supervisor], machine, 100, has_work))
        has_work.set()
        assert await check() == 40
        world.now_s = 101
        assert await check() == 30
        checks.append(9)
        assert [await check() for _ in range(2)] == [15, 7]
        assert world.cached_tokens(chat) == 56
        task.cancel()

    world, checks, has_work = World(), [50], asyncio.Event()
    (worker,), chat = world.workers, world.words(80)
    for now_s, priority in (
        (0, "interactive"),
        (50, "interactive"),
        (60, "normal"),
        (70, "normal"),
    ):
        world.now_s = now_s
        world.cached_tokens(chat if now_s == 50 else [now_s // 5 + 1] * 80, priority)
        worker.advance()  # which ends the tick
        worker.advance()  # and releases the lane
    supervisor = SimpleNamespace(scheduler=worker.scheduler, wake=worker.wake)
    machine = SimpleNamespace(
        total_bytes=lambda: 100, available_bytes=lambda: checks.append(checks[-1]) or checks[-1]
    )
    monkeypatch.setattr(shedding, "_CHECK_S", 0)
    monkeypatch.setattr(shedding, "time", SimpleNamespace(monotonic=lambda: world.now_s))
    asyncio.run(main())
