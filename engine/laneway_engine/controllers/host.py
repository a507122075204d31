"""The host carries out the functions that a guest imports."""

import struct
import time
from array import array
from collections.abc import Callable

from laneway_abi.processes.controllers import Start
from laneway_engine.controllers.fault import ControllerFault
from laneway_engine.controllers.guest import Guest
from laneway_engine.controllers.linking import BAD_DESCRIPTOR
from laneway_engine.controllers.storage import Storage
from laneway_engine.controllers.trie import Trie

# The ids of the blobs that a guest can read.
_ARGUMENT, _TOKENIZED, _EMPTY, _CALL, _STORED, _BLOBS, _TRIE = 1, 2, 3, 4, 5, 20, 100
_CAPABILITIES = (b"fork", b"ff_tokens", b"backtrack")
_INVALID, _UNKNOWN_CLOCK = 28, 63
_STANDARD_ERROR, _CHARACTER_DEVICE, _MONOTONIC = 2, 2, 1
# The time limit interrupts only the guest's own code, so the work of each host call is bounded.
_MOST_MASKS = 256
_MOST_PIECES = 1024
_RESULT_BYTES = 2**20
_TEXT_BYTES = 2**20  # tokenized in one step
_LEAST_TEXT_BYTES = 256  # the least that one call counts for against that limit
_GREEDY_BYTES = 1024


class Host:
    """The host serves the calls of whichever guest is running.

    Each public method but `begin_call` is named after its import. The host passes data to a guest
    as a numbered blob, which the guest then copies with `read_blob`.
    """

    guest: Guest  # the one that is running

    def __init__(self, start: Start, trie: Trie, encode: Callable[[str], list[int]]) -> None:
        self.storage = Storage(start.limits.storage_bytes)
        self._start, self._trie, self._encode = start, trie, encode
        self._began_ns = time.monotonic_ns()
        self._text_bytes = 0

    def begin_call(self, guest: Guest, argument: bytes) -> None:
        """Make `guest` the running one, give it its call's argument, and clear its last results."""
        self.guest, self._text_bytes = guest, 0
        guest.blobs[_CALL], guest.masks, guest.result = argument, [], None

    def read_blob(self, blob: int, destination: int, size: int) -> int:
        """Copy up to `size` bytes of a blob into the guest, and return the blob's whole length."""
        if blob >= _BLOBS and blob != _TRIE:
            raise ControllerFault(f"it read blob {blob}, which does not exist")
        own = self._start.argument if blob == _ARGUMENT else self.guest.blobs.get(blob, b"")
        data = self._trie.blob if blob == _TRIE else own
        if size:
            self.guest.write(destination, data[:size])
        return len(data)

    def module_arg(self) -> int:
        """Return the id of the blob that holds the request's `controller_arg`."""
        return _ARGUMENT

    def tokens(self) -> int:
        """Return the id of an empty blob. A guest gets its tokens in each call's argument."""
        return _EMPTY

    def process_arg(self) -> int:
        """Return the id of the blob that holds the argument of the call in progress."""
        return _CALL

    def token_trie(self) -> int:
        """Return the id of the blob that holds the vocabulary's trie."""
        return _TRIE

    def self_seq_id(self) -> int:
        """Return the number of the running guest's branch."""
        return self.guest.number

    def eos_token(self) -> int:
        """Return the token that stands for the end of a turn."""
        return int(self._trie.eos_token)

    def tokenize(self, source: int, size: int) -> int:
        """Tokenize text in the guest's memory, and return the id by which the guest reads the tokens.

        Bytes from the first invalid UTF-8 on are matched greedily against the vocabulary. Raise
        ControllerFault if they exceed `_GREEDY_BYTES`, or one step's text exceeds `_TEXT_BYTES`.
        """
        self.guest.checked_address(source, size)
        self._text_bytes += max(size, _LEAST_TEXT_BYTES)
        if self._text_bytes > _TEXT_BYTES:
            raise ControllerFault(f"it tokenized more than {_TEXT_BYTES:,} bytes in one step")
        data = self.guest.read(source, size)
        try:
            text, rest = data.decode(), b""
        except UnicodeDecodeError as error:
            text, rest = data[: error.start].decode(), data[error.start :]
        if len(rest) > _GREEDY_BYTES:
            raise ControllerFault(f"it tokenized {len(rest):,} bytes after one that is not UTF-8")
        tokens = (self._encode(text) if text else []) + self._trie.tokenize_greedily(rest)
        self.guest.blobs[_TOKENIZED] = array("I", tokens).tobytes()
        return _TOKENIZED

    def storage_cmd(self, source: int, size: int) -> int:
        """Run a guest's JSON storage command, and return the id of the blob with the answer."""
        command = self._read_limited(
            "a storage command", source, size, self.storage.command_limit_bytes
        )
        self.guest.blobs[_STORED] = self.storage.run(command)
        return _STORED

    def return_logit_bias(self, source: int) -> int:
        """Copy a token mask out of the guest, and return the index by which its result names it."""
        masks = self.guest.masks
        if len(masks) == _MOST_MASKS:
            raise ControllerFault(f"it returned more than {_MOST_MASKS} masks in one step")
        masks.append(self.guest.read(source, 4 * self._start.masks.slot_words))
        return len(masks) - 1

    def return_process_result(self, source: int, size: int) -> None:
        """Copy the JSON result of the call in progress out of the guest."""
        limit_bytes = _RESULT_BYTES + 2 * len(self.guest.blobs[_CALL])  # it may repeat the prompt
        self.guest.result = self._read_limited("a result", source, size, limit_bytes)

    def get_config(self, source: int, size: int) -> int:
        """Return 1 if the guest names a capability that this host has, and otherwise 0."""
        self.guest.checked_address(source, size)
        return self.guest.read(source, min(size, 64)) in _CAPABILITIES

    def stop(self) -> None:
        """Fail the controller, which calls this to abort."""
        raise ControllerFault("it called aici_host_stop")

    def proc_exit(self, code: int) -> None:
        """Fail the controller, since a guest may not exit."""
        raise ControllerFault(f"it exited with status {code}")

    def fd_write(self, fd: int, pieces: int, count: int, written: int) -> int:
        """Add what a guest writes to standard output or error to its log, keeping only the end."""
        if not 0 < fd <= _STANDARD_ERROR:
            return BAD_DESCRIPTOR
        if count > _MOST_PIECES:
            return _INVALID
        guest, limit_bytes, total = self.guest, self._start.limits.log_bytes, 0
        for source, size in struct.iter_unpack("<2I", guest.read(pieces, 8 * count)):
            guest.checked_address(source, size)
            kept, total = min(size, limit_bytes), total + size
            guest.log += guest.read(source + size - kept, kept)
            if (excess := len(guest.log) - limit_bytes) > 0:
                del guest.log[: max(excess, limit_bytes // 4)]
        if written:
            guest.write(written, struct.pack("<I", total % 2**32))
        return 0

    def fd_fdstat_get(self, fd: int, destination: int) -> int:
        """Describe the three standard streams as character devices. No other descriptor exists."""
        if fd > _STANDARD_ERROR:
            return BAD_DESCRIPTOR
        self.guest.write(destination, bytes([_CHARACTER_DEVICE]).ljust(24, b"\0"))
        return 0

    def clock_time_get(self, clock: int, precision: int, destination: int) -> int:
        """Give the guest monotonic time, rounded down to the allowed resolution, or else 0."""
        if clock != _MONOTONIC:
            return _UNKNOWN_CLOCK
        tick_ns, now_ns = self._start.limits.timer_ns, time.monotonic_ns() - self._began_ns
        self.guest.write(destination, struct.pack("<Q", tick_ns and now_ns - now_ns % tick_ns))
        return 0

    def args_sizes_get(self, count: int, size: int) -> int:
        """Tell the guest that it has no arguments, or no environment variables."""
        self.guest.write(count, bytes(4))
        self.guest.write(size, bytes(4))
        return 0

    environ_sizes_get = args_sizes_get

    def _read_limited(self, what: str, source: int, size: int, limit_bytes: int) -> bytes:
        """Copy bytes out of the guest, or raise a fault that names `what` if they are too many."""
        self.guest.checked_address(source, size)
        if size > limit_bytes:
            raise ControllerFault(
                f"it gave {what} of {size:,} bytes, and the limit is {limit_bytes:,}"
            )
        return self.guest.read(source, size)
