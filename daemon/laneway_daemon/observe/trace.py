"""A trace is written in the Trace Event JSON format, which Perfetto opens."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

TRACE_LIMIT_BYTES = 256 * 2**20


class Trace:
    """This writes the file of `--trace`, in the Trace Event JSON format that Perfetto opens.

    Each worker appears as a process and each lane as a thread, with lane 0 for the worker itself.
    Writing stops at `TRACE_LIMIT_BYTES`. The closing bracket is optional, so a killed daemon's
    trace opens too.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb")
        self._bytes = 0
        self._named: set[int] = set()

    def span(
        self, name: str, worker: int, lane: int, began_s: float, ended_s: float, **facts: object
    ) -> None:
        """Write an event that lasted from `began_s` to `ended_s`, with `facts` as its details."""
        self._write(name, "X", worker, lane, facts, ts=began_s * 1e6, dur=(ended_s - began_s) * 1e6)

    def instant(self, name: str, worker: int, lane: int, at_s: float) -> None:
        """Write an event that has no duration."""
        self._write(name, "i", worker, lane, {}, ts=at_s * 1e6, s="t")

    def name_lane(self, worker: int, lane: int, label: str) -> None:
        """Write the label that a trace viewer shows for a lane, and for its worker if new."""
        if worker not in self._named:
            self._named.add(worker)
            self._write("process_name", "M", worker, 0, {"name": f"worker {worker}"})
        self._write("thread_name", "M", worker, lane, {"name": label})

    def flush(self) -> None:
        """Write the buffered events to the file, ignoring any error."""
        with suppress(OSError, ValueError):  # the next write says why, or it is closed
            self._file.flush()

    def close(self) -> None:
        """End the JSON array and close the file. Later events are ignored."""
        with suppress(OSError, ValueError), self._file:
            self._file.write(b"\n]\n" if self._bytes else b"[]\n")

    def _write(
        self,
        name: str,
        phase: str,
        worker: int,
        lane: int,
        facts: dict[str, object],
        **more: object,
    ) -> None:
        """Append one event. If the file is at its limit or cannot be written, end the trace."""
        if self._file.closed:
            return
        event = {"name": name, "ph": phase, "pid": worker + 1, "tid": lane, "args": facts, **more}
        try:
            self._bytes += self._file.write(
                (b",\n" if self._bytes else b"[\n") + msgspec.json.encode(event)
            )
            if self._bytes > TRACE_LIMIT_BYTES:
                raise OSError(f"it has reached its limit of {TRACE_LIMIT_BYTES:,} bytes")
        except OSError as error:
            log.warning("the trace ends here: %s", error)
            self.close()
