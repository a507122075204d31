import mmap
import multiprocessing
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from laneway_abi.errors import Overloaded
from laneway_abi.shared_memory.references import RingRef
from laneway_abi.shared_memory.regions import Region, create_segment
from laneway_abi.shared_memory.rings import (
    OutOfBounds,
    RingFull,
    RingReader,
    RingWriter,
    StaleGeneration,
    UnknownRing,
    new_shape,
    ring_bytes,
)
from laneway_abi.shared_memory.signals import SIGNALS_BYTES, Signals


def shared_pair(size):
    with closing(create_segment(size)) as segment:
        return Region.shared(segment.write_fd, writable=True), Region.shared(
            segment.read_fd, writable=False
        )


@pytest.fixture(params=["shared", "in memory"])
def regions(request):
    return shared_pair if request.param == "shared" else lambda size: [Region.private(size)] * 2


@pytest.fixture
def ring(regions):
    def make(slots=4, slot_words=3):
        shape = new_shape(slots, slot_words)
        writable, readable = regions(ring_bytes(shape))
        return RingWriter(shape, writable), RingReader(shape, readable)

    return make


def test_a_long_prompt_takes_several_slots(ring):
    writer, reader = ring()
    references = writer.write_tokens(list(range(10, 18)))
    assert [(r.index, r.count, r.generation) for r in references] == [
        (0, 3, 1),
        (1, 3, 2),
        (2, 2, 3),
    ]
    assert reader.read_tokens(references) == list(range(10, 18))
    assert reader.read_tokens(writer.write_tokens([])) == []


def test_a_row_of_logits_keeps_its_bits(ring):
    writer, reader = ring()
    row = np.array([-0.0, np.inf, 1e-40], np.float32)
    assert reader.read_rows([writer.write_row(row)]).tobytes() == row.tobytes()
    with pytest.raises(OutOfBounds):
        writer.write_row(np.zeros(4, np.float32))


def test_a_writer_reuses_only_released_slots(ring):
    writer, reader = ring()
    references = [writer.write_tokens([token]) for token in range(4)]
    writer.release(keep=3)
    with pytest.raises(RingFull):
        writer.write_tokens([7, 7, 7, 7])
    assert reader.read_tokens(references[0]) == [0]  # the refused write changed nothing
    writer.write_tokens([9])
    assert [reader.read_tokens(r) for r in references[1:]] == [[1], [2], [3]]
    with pytest.raises(StaleGeneration) as caught:
        reader.read_tokens(references[0])
    assert (caught.value.reference, caught.value.current) == (1, 5)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"index": 4}, OutOfBounds),
        ({"index": -1}, OutOfBounds),
        ({"count": 1}, OutOfBounds),
        ({"count": 3}, OutOfBounds),
        ({"count": 4}, OutOfBounds),
        ({"count": -1}, OutOfBounds),
        ({"generation": 2}, StaleGeneration),
        ({"generation": 2**64 + 1}, StaleGeneration),
        ({"index": 1, "generation": 0}, StaleGeneration),
    ],
)
def test_a_wrong_reference_is_refused(ring, change, error):
    writer, reader = ring()
    (reference,) = writer.write_tokens([5, 6])
    with pytest.raises(error):
        reader.read_tokens([replace(reference, **change)])


def test_an_earlier_rings_reference_never_passes(ring):
    (old_writer, _), (writer, reader) = ring(), ring()
    writer.write_tokens([2])
    with pytest.raises(UnknownRing):
        reader.read_tokens(old_writer.write_tokens([1]))


def test_signals_reach_the_reader(regions):
    daemon, worker = map(Signals, regions(SIGNALS_BYTES))
    assert (worker.yield_requested, worker.latency_wanted) == (0, False)
    daemon.request_yield()
    daemon.request_yield()
    daemon.latency_wanted = True
    assert (worker.yield_requested, worker.latency_wanted) == (2, True)


def test_a_segment_has_no_name_and_its_reader_cannot_write():
    with closing(create_segment(4096)) as segment:
        assert Path(f"/proc/self/fd/{segment.read_fd}").readlink().name.endswith("(deleted)")
        assert os.fstat(segment.read_fd).st_blocks * 512 == 4096  # reserved, though untouched
        assert os.fstat(segment.read_fd).st_mode & 0o777 == 0
        with pytest.raises(PermissionError):
            mmap.mmap(segment.read_fd, 0)
        with pytest.raises(PermissionError):
            RingWriter(new_shape(1, 1), Region.shared(segment.read_fd, writable=False))


def test_too_little_shared_memory_is_a_message():
    shm = os.statvfs("/dev/shm")
    with pytest.raises(Overloaded, match="/dev/shm"):
        create_segment(2 * shm.f_blocks * shm.f_frsize)


def _hammer(writer, stop):
    generation = 0
    while not stop.value:
        generation += 1
        writer.release()
        writer.write_row(np.full(writer.shape.slot_words, generation, np.uint32).view(np.float32))


def test_two_processes_on_a_tiny_ring_never_read_a_torn_or_recycled_slot():
    """The writer ignores its reader, so that the generation check is all that stands between."""
    shape = new_shape(2, 16384)
    writable, readable = shared_pair(ring_bytes(shape))
    reader = RingReader(shape, readable)
    context = multiprocessing.get_context("fork")
    stop = context.RawValue("b", 0)
    hammer = context.Process(target=_hammer, args=(RingWriter(shape, writable), stop))
    hammer.start()
    good = caught_writing = 0
    generation = 1
    try:
        while good < 5000 or caught_writing < 200:
            reference = RingRef(shape.ring_id, (generation - 1) % 2, generation)
            try:
                words = reader.read_rows([reference]).view(np.uint32)
            except StaleGeneration as stale:
                caught_writing += stale.current == 0 and generation > 1
                generation = stale.current or generation
                continue
            assert words.min() == words.max() == generation
            good += 1
    finally:
        stop.value = 1
        hammer.join()
    assert hammer.exitcode == 0
