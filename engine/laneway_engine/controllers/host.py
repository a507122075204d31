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
    """This implements the `aici_host_*` and WASI functions that a controller imports.

    `GuestRunner` makes one for a request, and `begin_call` says which WebAssembly instance it
    serves. The other public methods are named after their imports. Data goes to the controller as a
    blob: bytes with an id, which it copies with `read_blob`.
    """

    guest: Guest  # the one that is running

    def __init__(self, start: Start, trie: Trie, encode: Callable[[str], list[int]]) -> None:
        self.storage = Storage(start.limits.storage_bytes)
        self._start, self._trie, self._encode = start, trie, encode
        self._began_ns = time.monotonic_ns()
        self._text_bytes = 0

    def begin_call(self, guest: Guest, argument: bytes) -> None:
        """Prepare to serve the controller instance `guest`, before one of its exports is called.

        It can then read `argument` through `process_arg`. Its previous masks and result are
        cleared.
        """
        self.guest, self._text_bytes = guest, 0
        guest.blobs[_CALL], guest.masks, guest.result = argument, [], None

    def read_blob(self, blob: int, destination: int, size: int) -> int:
        """Copy up to `size` bytes of the data with id `blob` into the controller's memory.

        Return the data's whole length, so a `size` of 0 only measures it. The ids come from imports
        such as `module_arg` and `tokenize`.
        """
        if blob >= _BLOBS and blob != _TRIE:
            raise ControllerFault(f"it read blob {blob}, which does not exist")
        own = self._start.argument if blob == _ARGUMENT else self.guest.blobs.get(blob, b"")
        data = self._trie.blob if blob == _TRIE else own
        if size:
            self.guest.write(destination, data[:size])
        return len(data)

    def module_arg(self) -> int:
        """Return the id by which `read_blob` gives the request's `controller_arg`."""
        return _ARGUMENT

    def tokens(self) -> int:
        """Answer `aici_host_tokens` with an id for which `read_blob` gives no bytes.

        A controller gets its tokens through `process_arg` instead.
        """
        return _EMPTY

    def process_arg(self) -> int:
        """Return the id by which `read_blob` gives the controller its JSON argument.

        That is the argument of the `aici_init_prompt` or `aici_mid_process` in progress.
        """
        return _CALL

    def token_trie(self) -> int:
        """Return the id by which `read_blob` gives the controller the vocabulary, as a trie."""
        return _TRIE

    def self_seq_id(self) -> int:
        """Return the running controller instance's number: 0 for the first, and more for a fork.

        It is `UNNUMBERED` while the controller starts up.
        """
        return self.guest.number

    def eos_token(self) -> int:
        """Return the id of the token with which the model ends its reply."""
        return int(self._trie.eos_token)

    def tokenize(self, source: int, size: int) -> int:
        """Tokenize text in the controller's memory, and return the id of the blob with the tokens.

        The id is always the same, so each call replaces the last result. Bytes from the first
        invalid UTF-8 on are matched greedily against the vocabulary. Raise ControllerFault if they
        exceed `_GREEDY_BYTES`, or if all the text since `begin_call` exceeds `_TEXT_BYTES`.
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
        """Run a controller's ReadVar or WriteVar, and return its answer's id for `read_blob`."""
        command = self._read_limited(
            "a storage command", source, size, self.storage.command_limit_bytes
        )
        self.guest.blobs[_STORED] = self.storage.run(command)
        return _STORED

    def return_logit_bias(self, source: int) -> int:
        """Copy a mask of allowed tokens from the controller's memory, and return its index.

        The controller's result names that index as `sample_mask`. Raise ControllerFault for more
        than `_MOST_MASKS` in one step.
        """
        masks = self.guest.masks
        if len(masks) == _MOST_MASKS:
            raise ControllerFault(f"it returned more than {_MOST_MASKS} masks in one step")
        masks.append(self.guest.read(source, 4 * self._start.masks.slot_words))
        return len(masks) - 1

    def return_process_result(self, source: int, size: int) -> None:
        """Copy the controller's JSON result from its memory into `guest.result`.

        It answers the `aici_init_prompt` or `aici_mid_process` in progress. Raise ControllerFault
        if it is too large.
        """
        limit_bytes = _RESULT_BYTES + 2 * len(self.guest.blobs[_CALL])  # it may repeat the prompt
        self.guest.result = self._read_limited("a result", source, size, limit_bytes)

    def get_config(self, source: int, size: int) -> int:
        """Return 1 if the controller asks about "fork", "ff_tokens" or "backtrack", and else 0."""
        self.guest.checked_address(source, size)
        return self.guest.read(source, min(size, 64)) in _CAPABILITIES

    def stop(self) -> None:
        """Raise ControllerFault, since the controller has called `aici_host_stop` to abort."""
        raise ControllerFault("it called aici_host_stop")

    def proc_exit(self, code: int) -> None:
        """Raise ControllerFault for WASI's `proc_exit`, since a controller may not exit."""
        raise ControllerFault(f"it exited with status {code}")

    def fd_write(self, fd: int, pieces: int, count: int, written: int) -> int:
        """Append a controller's standard output or error to its log, as WASI's `fd_write`.

        A log that outgrows `log_bytes` loses its start. Return 0, or a WASI error number.
        """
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
        """Tell a controller that descriptors 0 to 2 are character devices, and return 0.

        Return `BAD_DESCRIPTOR` for any other.
        """
        if fd > _STANDARD_ERROR:
            return BAD_DESCRIPTOR
        self.guest.write(destination, bytes([_CHARACTER_DEVICE]).ljust(24, b"\0"))
        return 0

    def clock_time_get(self, clock: int, precision: int, destination: int) -> int:
        """Write the nanoseconds since the controller started to its memory, and return 0.

        The time is rounded down to a multiple of `timer_ns`, and is always 0 if that is 0. Any
        clock but WASI's monotonic one returns an error number.
        """
        if clock != _MONOTONIC:
            return _UNKNOWN_CLOCK
        tick_ns, now_ns = self._start.limits.timer_ns, time.monotonic_ns() - self._began_ns
        self.guest.write(destination, struct.pack("<Q", tick_ns and now_ns - now_ns % tick_ns))
        return 0

    def args_sizes_get(self, count: int, size: int) -> int:
        """Tell a controller through WASI that it has no arguments, or no environment variables."""
        self.guest.write(count, bytes(4))
        self.guest.write(size, bytes(4))
        return 0

    environ_sizes_get = args_sizes_get

    def _read_limited(self, what: str, source: int, size: int, limit_bytes: int) -> bytes:
        """Return bytes of the controller's memory, or raise ControllerFault past `limit_bytes`.

        `what` names the data in the message.
        """
        self.guest.checked_address(source, size)
        if size > limit_bytes:
            raise ControllerFault(
                f"it gave {what} of {size:,} bytes, and the limit is {limit_bytes:,}"
            )
        return self.guest.read(source, size)
