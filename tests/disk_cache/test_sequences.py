"""The copier's thread may ask for a piece at any moment of the worker's own."""

import pytest

from laneway_abi.processes.copies import Piece
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import tiny


@pytest.mark.parametrize("kind", ["hybrid", "windows"])
def test_a_fork_holds_nothing_until_it_is_whole(models, tmp_path, kind):
    engine = tiny.load_engine(models[kind], tmp_path, KernelFamily())
    sequences, piece, seen = engine.sequences, Piece(b"", 45, is_state=True), []
    engine.step([Span(1, range(3, 48), 1)])
    for pool in sequences._pools:
        pool._copy_page = lambda source, target: seen.append(sequences.holds(2, piece))
    engine.fork(1, 2, 45)
    assert (set(seen), sequences.holds(2, piece)) == ({False}, True)
    engine.step([Span(2, [3], 1)])
    assert not sequences.holds(2, piece)
