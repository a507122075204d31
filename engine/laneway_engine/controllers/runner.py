"""One process runs all the guests of one request."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
import wasmtime

from laneway_abi.processes import controllers as c
from laneway_abi.protocol.wire import Wire
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.controllers.fault import ControllerFault
from laneway_engine.controllers.guest import PAGE_BYTES, Guest
from laneway_engine.controllers.host import Host
from laneway_engine.controllers.linking import link
from laneway_engine.controllers.results import ResultReader
from laneway_engine.controllers.runtime import new_engine
from laneway_engine.controllers.sections import START_EXPORT
from laneway_engine.controllers.trie import Trie

_FRAMES_SHOWN = 8


class GuestRunner:
    """This runs one request's WebAssembly controller, in a process that the spawner forked.

    It keeps an instance, a `Guest`, for each branch of the reply, and calls each one that the
    daemon's `Round` message names.
    """

    def __init__(
        self,
        start: c.Start,
        code: bytes,
        trie: Trie,
        masks: RingWriter,
        wire: Wire,
        orders: Iterator[c.Order],
    ) -> None:
        self._start, self._limits, self._masks = start, start.limits, masks
        self._wire, self._orders = wire, orders
        self._engine = new_engine(start.limits)
        self._host = Host(start, trie, self._encode)
        self._results = ResultReader(trie.vocabulary, start.eos_tokens, masks)
        self._imports = link(self._engine, lambda name: getattr(self._host, name))
        self._numbers = itertools.count(1)
        self._waiting = False  # for the daemon; that time does not count against the guest
        try:
            module = wasmtime.Module.deserialize(self._engine, code)
            self._guests = {0: Guest(self._imports.linker, module, start.limits)}
        except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
            raise ControllerFault(
                f"it cannot be instantiated: {str(error).strip()[:500]}"
            ) from None

    def run(self) -> None:
        """Start the controller and send `Prompted`, then answer each `Round` with `Decided`.

        Return when the daemon closes the socket, or after sending a `Failure` for a
        ControllerFault.
        """
        threading.Thread(target=self._count_epochs, daemon=True).start()
        branch, guest = 0, self._guests[0]
        try:
            self._wire.send(self._initialise(guest))
            for order in self._orders:
                assert isinstance(order, c.Round)
                self._masks.release()
                self._guests = {each.branch: self._guests[each.branch] for each in order.changes}
                outcomes = []
                for change in order.changes:
                    branch, guest = change.branch, self._guests[change.branch]
                    outcomes.append(self._step(guest, change))
                self._wire.send(c.Decided(outcomes))
        except ControllerFault as fault:
            reason = str(fault)
            if guest.memory_bytes + 16 * PAGE_BYTES > self._limits.memory_bytes:
                limit_mib = self._limits.memory_bytes // 2**20
                reason += f"; its memory is at the limit of {limit_mib} MiB (--controller-memory)"
            self._wire.send(c.Failure(reason, branch, guest.take_log()))

    def _initialise(self, guest: Guest) -> c.Prompted:
        """Run the controller's start-up functions, and return the prompt it wants as `Prompted`."""

        def calls() -> None:
            """Call any start function, then `aici_init`, `aici_create` and `aici_init_prompt`."""
            for name in (START_EXPORT, "aici_init"):
                if function := guest.exports.get(name):
                    function(guest.store)
            guest.bind_step(handle := guest.exports["aici_create"](guest.store))
            self._host.begin_call(guest, msgspec.json.encode({"prompt": self._start.prompt}))
            guest.exports["aici_init_prompt"](guest.store, handle)

        self._host.begin_call(guest, b"")
        self._call_guest(guest, calls, self._limits.init_ms, "to start (--controller-init-ms)")
        guest.number = 0
        prompt = self._results.read_prompt(guest.result)
        return c.Prompted(prompt, guest.take_log(), self._host.storage.take_writes())

    def _step(self, guest: Guest, change: c.Change) -> c.Outcome:
        """Call one controller instance's `aici_mid_process`, and return its `Outcome`.

        `change` tells it which tokens were taken back and added. The instance is dropped if it
        returns no branch, and forked for each branch after the first.
        """
        argument = {
            "backtrack": change.backtrack,
            "tokens": change.tokens,
            "sampled": change.sampled,
            "fork_group": guest.siblings or [guest.number],
        }
        self._host.begin_call(guest, msgspec.json.encode(argument))
        doing = "over one step (--controller-step-ms, --controller-late-steps)"
        self._call_guest(guest, guest.step, self._limits.call_ms, doing)
        branches = self._results.read_branches(guest.result)
        if len(self._guests) + len(branches) - 1 > self._limits.forks:
            raise ControllerFault(
                f"it forked past {self._limits.forks} branches (--controller-forks)"
            )
        if not branches:
            del self._guests[guest.number]
        group = [guest, *(guest.fork(next(self._numbers)) for _ in branches[1:])]
        numbers, choices = [each.number for each in group], []
        for member, branch in zip(group, branches, strict=False):
            self._guests[member.number], member.siblings = member, numbers
            choices.append(self._results.make_choice(member.number, branch, guest.masks))
        return c.Outcome(guest.number, choices, guest.take_log(), self._host.storage.take_writes())

    def _call_guest(
        self, guest: Guest, calls: Callable[[], None], limit_ms: int, doing: str
    ) -> None:
        """Run `calls`, which enters the controller's WebAssembly, under a limit of `limit_ms`.

        Raise ControllerFault for a trap or a timeout. `doing` completes the message for a timeout.
        """
        guest.store.set_epoch_deadline(1 - (-limit_ms // self._limits.step_ms))
        try:
            calls()
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            if self._imports.raised:
                raise self._imports.raised from None
            if isinstance(error, wasmtime.Trap) and error.trap_code == wasmtime.TrapCode.INTERRUPT:
                raise ControllerFault(f"it took more than {limit_ms} ms {doing}") from None
            raise ControllerFault(_describe_trap(error)) from None

    def _count_epochs(self) -> None:
        """Advance wasmtime's epoch, the clock of a controller's time limits, for ever on a thread.

        A stalled machine stalls this too, so the stall does not count against the controller. Nor
        does the time spent waiting for the daemon to tokenize.
        """
        while True:
            time.sleep(self._limits.step_ms / 1000)
            if not self._waiting:
                self._engine.increment_epoch()

    def _encode(self, text: str) -> list[int]:
        """Send the daemon a `Tokenize` message for a controller's text, and wait for the tokens."""
        self._waiting = True
        self._wire.send(c.Tokenize(text))
        answer, self._waiting = next(self._orders), False
        assert isinstance(answer, c.Tokenized)
        return answer.tokens


def _describe_trap(error: Exception) -> str:
    """Describe a trap for the controller's author, with the innermost functions of its stack."""
    cause = str(error).strip().rpartition("\n")[2].strip().removeprefix("wasm trap: ")
    frames = error.frames[:_FRAMES_SHOWN] if isinstance(error, wasmtime.Trap) else []
    names = [(frame.func_name or f"function {frame.func_index}")[:100] for frame in frames]
    return f"it trapped: {cause[:200]}" + (f", in {' < '.join(names)}" if names else "")
