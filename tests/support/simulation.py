"""The real scheduler, rings and worker loop, run from a seed against a fake engine and clock."""

import random
import zlib
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from laneway_abi.processes.plans import EngineInfo, LaneSettings, StateCost, TickEnded
from laneway_abi.protocol.options import Temperature
from laneway_abi.protocol.records import Totals
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingReader, RingWriter, new_shape, ring_bytes
from laneway_abi.shared_memory.signals import SIGNALS_BYTES, Signals
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.placement import choose_scheduler, steal_jobs
from laneway_daemon.scheduler.scheduler import Scheduler
from laneway_daemon.workers.rings import WorkerRings, token_ring_shapes
from laneway_engine.hooks.factory import HookFactory
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.native.pages import PagePool
from laneway_engine.sampling.sampler import Sampler
from laneway_engine.worker.pacer import Pacer
from laneway_engine.worker.ticks import Worker
from tests.support.oracle import log_softmax

VOCABULARY = 32
EOS = 0
POISON = VOCABULARY  # computing it kills the worker
FAMILY = KernelFamily()
STATE_COSTS = {"hybrid": StateCost(recurrent=1), "large state": StateCost(5, 3, 1.5)}


def fake_logits(tokens):
    """A hash of every token so far. Half of the time it favours a loop, so that drafts are made."""
    checksum = zlib.crc32(np.asarray(tokens, np.uint32).tobytes())
    row = np.frombuffer(random.Random(checksum).randbytes(VOCABULARY), np.uint8) / np.float32(64)
    row[EOS] -= 1
    if checksum % 2 and len(tokens) > 1:
        row[tokens[-2] % VOCABULARY] += 6
    return row


class WorkerDeath(Exception):
    pass


class FakeEngine:
    """Its "keys and values" are the tokens, in real pages, so a wrong page gives wrong logits."""

    def __init__(self, world):
        self._world, size = world, world.page_tokens
        self._cells = np.full((world.pages, size), 999, np.uint32)
        self.pool = PagePool(
            world.pages,
            size,
            lambda source, target: np.copyto(self._cells[target], self._cells[source]),
        )
        self.length, self.drop, self.audit = self.pool.length, self.pool.drop, self.pool.audit
        self.info = EngineInfo(
            "fake",
            "fake",
            "fake",
            VOCABULARY,
            4096,
            size,
            world.pages,
            world.lanes,
            world.lanes + world.kept,
            0,
            200,
            can_cut=world.state in ("paged", "copied"),
            can_undo=world.state != "recurrent",
            forks_share=world.state in ("paged", *STATE_COSTS),
            state=STATE_COSTS.get(world.state, StateCost()),
        )

    def focus(self, sequences):
        pass

    def release_memory(self):
        self._cells[self.pool.slots.discard_free()] = 999

    def reserve(self, sequence, length):
        assert self.info.can_cut or not self.length(sequence)
        self.pool.reserve(sequence, length)
        assert self.pages_used <= self.info.pages

    def fill(self, sequence, tokens, start):
        """As the copier does."""
        size, pages = self._world.page_tokens, self.pool.pages_of(sequence, 0, len(tokens))
        for position in range(start, len(tokens)):
            self._cells[pages[position // size], position % size] = tokens[position]

    def cut(self, sequence, length):
        assert self.info.can_cut or (self.info.can_undo and length >= self._settled[sequence])
        self.pool.cut(sequence, length)

    def fork(self, source, target, length):
        assert self.info.can_cut or length == self.length(source)
        if self.info.forks_share:
            self.pool.fork(source, target, length)
            assert self.pages_used <= self.info.pages
        else:
            pages = list(self.pool.extend(target, length).pages)
            self._cells[pages] = self._cells[list(self.pool.extend(source, 0).pages)[: len(pages)]]

    @property
    def pages_used(self):
        return self.pool.used + sum(map(self.info.state.at_rest, self.pool.page_counts()))

    def step(self, spans, interrupt_address=None, spare_core_s=0, resting=0):
        world, size, rows = self._world, self._world.page_tokens, []
        self._settled = {
            span.sequence: self.length(span.sequence) + len(span.tokens) - span.logit_rows + 1
            for span in spans
        }
        if interrupt_address and world.rng.random() < world.drop_rate:
            return None
        world.now_s += 0.004 + world.token_s * sum(len(span.tokens) for span in spans)
        for span in spans:
            if POISON in span.tokens:
                raise WorkerDeath
            table = self.pool.extend(span.sequence, len(span.tokens))
            for position, token in enumerate(span.tokens, table.length - len(span.tokens)):
                self._cells[table.pages[position // size], position % size] = token
            stored = self._cells[list(table.pages)].ravel()
            rows += [fake_logits(stored[: table.length - back]) for back in range(span.logit_rows)][
                ::-1
            ]
        assert self.pages_used + len(spans) * self.info.state.recurrent <= self.info.pages
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)


@dataclass
class Request:
    job: Job
    prompt: list
    scheduler: Scheduler
    scoring: bool
    reply: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    unread_rows: deque = field(default_factory=deque)
    ring: RingReader | None = None
    ends: list = field(default_factory=list)

    def check(self):
        """Against the same request alone."""
        (end,) = self.ends
        if POISON in self.prompt:
            assert end in ("failed", "cancelled")
            assert not self.reply
            return
        settings, tokens, wanted_end = self.job.settings, list(self.prompt), "length"
        sampler = Sampler(FAMILY, settings)
        while len(tokens) < settings.prompt_tokens + settings.max_tokens:
            if (token := sampler.draw(fake_logits(tokens), tokens)) in settings.eos_tokens:
                wanted_end = "eos"
                break
            tokens.append(token)
        wanted = tokens[settings.prompt_tokens :]
        if end == "cancelled":
            assert self.reply == wanted[: len(self.reply)]
            return
        assert (self.reply, end) == (wanted, wanted_end)
        if self.scoring:
            rows = [
                log_softmax(fake_logits(tokens[:n]))[tokens[n]] for n in range(1, len(self.prompt))
            ]
            np.testing.assert_allclose(self.scores, rows, atol=1e-5)


class SimulatedWorker:
    """One worker and its scheduler, joined as the supervisor joins them."""

    def __init__(self, world):
        self.world, self.scheduler = world, Scheduler(world.totals)
        self.tick = self.worker = None
        self.steps = []  # for each step, the jobs in it

    def start(self):
        world = self.world
        shapes = token_ring_shapes(world.lanes, 0)
        regions = [Region.private(size) for size in (*map(ring_bytes, shapes), SIGNALS_BYTES)]
        self.rings, self.engine, self.logits = (
            WorkerRings(shapes, regions),
            FakeEngine(world),
            deque(),
        )
        self.worker = Worker(
            self.engine,
            FAMILY,
            Pacer(200, world.chunk, 0.004),
            Signals(regions[2]),
            RingReader(shapes[0], regions[0]),
            RingWriter(shapes[1], regions[1]),
            lambda writable: self.logits.popleft(),
            HookFactory(VOCABULARY, speculate=world.speculate and self.engine.info.can_undo),
            clock=lambda: world.now_s,
        )
        self.scheduler.worker_started(self.engine.info)
        self.reads = []
        if world.has_disk:
            self.scheduler.worth_reading = self._worth_reading

    def kill(self):
        self.tick = self.worker = None
        for job in self.scheduler.worker_died():
            self.world.end(job, "failed")

    def wake(self):
        if self.tick:
            self.rings.signals.request_yield()

    def _worth_reading(self, job, cached):
        """The disk has any whole page of a job, or any state, up to a length that chance picks."""
        if POISON in job.tokens:
            return 0
        length = min(len(job.reusable), zlib.crc32(job.tokens[:9].tobytes()) % 250)
        length -= length % self.world.page_tokens * self.engine.info.can_cut
        return length if length > cached else 0

    def _end_a_read(self):
        """It may fail anywhere."""
        world = self.world
        lane = self.reads.pop(world.rng.randrange(len(self.reads)))
        if self.scheduler.holds_lane(lane):
            lengths = range(lane.computed, lane.reading_to, world.page_tokens)
            failed = world.rng.choice(lengths) * self.engine.info.can_cut
            length = failed if world.rng.random() < 0.3 else lane.reading_to
            self.engine.fill(lane.number, lane.job.tokens[:length], lane.computed)
            self.scheduler.read_ended(lane, length)
            self.wake()

    def advance(self):
        """To the next step boundary."""
        if not self.worker:
            self.start()
        if self.reads and self.world.rng.random() < self.world.read_rate:
            self._end_a_read()
        self.rings.signals.latency_wanted = any(
            job.priority == "interactive" for job in self.world.live
        )
        if not self.tick and not self._plan():
            return
        try:
            event = next(self.tick)
        except WorkerDeath:
            self.kill()
            return
        if isinstance(event, TickEnded):
            self.scheduler.tick_ended(event.pages_used)
            self.tick = None
        else:
            self._record(event)
        assert self.scheduler.lane_table.pages.used == self.engine.pages_used
        assert len(self.scheduler.lane_table.lanes) <= self.world.lanes
        self.engine.audit()

    def _plan(self):
        world = self.world
        for job in steal_jobs(self.scheduler, world.schedulers):
            world.requests[job].scheduler = self.scheduler
        if not (outline := self.scheduler.plan(world.now_s)):
            return False
        rings = {}
        self.reads += outline.reads
        for job in (lane.job for lane in outline.opened if lane.job.logits_slots):
            rings[job] = shape = new_shape(job.logits_slots, VOCABULARY)
            self.logits.append(Region.private(ring_bytes(shape)))
            world.requests[job].ring = RingReader(shape, self.logits[-1])
        self.tick = self.worker.tick(self.rings.plan(outline, rings))
        return True

    def _record(self, event):
        self.steps.append([self.scheduler.running(step.lane).job for step in event.lanes])
        for job, step in zip(self.steps[-1], event.lanes, strict=True):
            output, request = self.rings.read(step, job), self.world.requests[job]
            self.scheduler.stepped(step, output.tokens, self.world.now_s)
            if not request.ends:
                request.reply += output.tokens
                request.scores += [score.logprob for score in output.prompt_logprobs]
                request.unread_rows += [(request.ring, reference) for reference in output.logits]
                if output.end:
                    self.world.end(job, output.end)


class World:
    def __init__(
        self,
        seed=0,
        *,
        workers=1,
        lanes=4,
        pages=400,
        page_tokens=8,
        chunk=64,
        kept=16,
        token_s=0.0005,
        speculate=False,
        has_disk=False,
        state="paged",  # "copied"; or the uncuttable "sliding", "recurrent" and STATE_COSTS
    ):
        self.rng = random.Random(seed)
        self.lanes, self.pages, self.page_tokens, self.chunk, self.kept = (
            lanes,
            pages,
            page_tokens,
            chunk,
            kept,
        )
        self.token_s, self.drop_rate, self.now_s = token_s, 0.0, 0.0
        self.has_disk, self.read_rate = has_disk, 0.2
        self.totals, self.speculate, self.state = Totals(), speculate, state
        self.requests, self.live = {}, {}
        self.ended = []
        self.workers = [SimulatedWorker(self) for _ in range(workers)]
        self.schedulers = [worker.scheduler for worker in self.workers]
        for worker in self.workers:
            worker.start()

    def submit(
        self, prompt, max_tokens, priority="normal", *, client=0, domain=0, eos=False, **extras
    ):
        settings = LaneSettings(
            len(prompt), max_tokens, [Temperature(0.8)], len(self.requests), eos_tokens=[EOS] * eos
        )
        job = Job(settings, priority, client, str(domain), self.now_s, **extras)
        job.append(prompt)
        self.requests[job] = self.live[job] = Request(
            job, prompt, choose_scheduler(job, self.schedulers), "score_from" in extras
        )
        self.requests[job].scheduler.add(job)
        self.wake(job)
        return job

    def end(self, job, reason):
        request = self.live.pop(job)
        request.ends.append(reason)
        request.scheduler.remove(job)
        self.ended.append(job)
        self.wake(job)

    def wake(self, job):
        self.workers[self.schedulers.index(self.requests[job].scheduler)].wake()

    def read_rows(self, job):
        request = self.requests[job]
        while request.unread_rows:
            ring, reference = request.unread_rows.popleft()
            wanted = fake_logits(request.prompt + request.reply[: job.released_rows])
            assert (ring.read_rows([reference])[0] == wanted).all()
            job.released_rows += 1
        self.wake(job)

    def run(self, until=None, limit=100_000):
        for _ in range(limit):
            if until() if until else not self.live:
                return
            self.rng.choice(self.workers).advance()
        raise AssertionError("the simulation does not end")

    def cached_tokens(self, prompt, priority="normal", **options):
        """Run a one-token request, and return how much of its prompt came from the cache."""
        job = self.submit(prompt, 1, priority, **options)
        self.run()
        return job.cached_tokens

    def audit_prefix_caches(self):
        for scheduler in self.schedulers:
            if scheduler.lane_table:
                scheduler.lane_table.prefix_cache.audit()

    def check(self):
        self.audit_prefix_caches()
        for request in self.requests.values():
            request.check()

    def words(self, count):
        return [self.rng.randrange(1, VOCABULARY) for _ in range(count)]
