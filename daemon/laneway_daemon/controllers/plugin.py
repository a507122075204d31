"""Controllers join the daemon only here, as a plugin that takes uploads and runs requests."""

import asyncio
import importlib.util
from collections.abc import Awaitable, Callable

import msgspec

from laneway_abi.errors import ControllerFailed, InvalidRequest, Overloaded, Unsupported
from laneway_abi.extras import missing_extra
from laneway_abi.processes.controllers import BuildTrie, Compile, Limits
from laneway_abi.protocol.answers import Answer, Finished, Started, Uploaded
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import (
    Call,
    Chat,
    Generate,
    StreamRequest,
    Ticket,
    Turn,
    UploadController,
)
from laneway_daemon.controllers.branch import ReplyLimits
from laneway_daemon.controllers.branch_jobs import BranchJobs
from laneway_daemon.controllers.chunk_sender import ChunkSender
from laneway_daemon.controllers.modules import ModuleStore, PartialUploads
from laneway_daemon.controllers.reply import ControlledReply, ControllerSetup
from laneway_daemon.controllers.spawner import MemoryFile, Spawner
from laneway_daemon.serving.admission import CONSTRAINTS
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.prompts import prompt_of
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.turns import unsupported_in_conversation
from laneway_daemon.settings import Settings, SettingsError

_KEPT_FILES = 16  # compiled modules, and the tries of models
_UNSUPPORTED = (
    *CONSTRAINTS,
    "tools",
    "ignore_eos",
    "logits",
    "logprobs",
    "prompt_logprobs",
    "reasoning_budget",
)


class ControllerPlugin:
    """`Service` hands this every request that uploads a controller or generates under one.

    It stores and compiles the WebAssembly modules, enforces the `--controller-*` limits, and runs
    each generation as a `ControlledReply`.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.allow_controllers and not importlib.util.find_spec("wasmtime"):
            raise SettingsError(missing_extra("running controllers", "controllers"))
        self._settings = settings
        self._limits = limits = _limits_from(settings)
        allowed_s = limits.compile_s + (limits.init_ms + limits.forks * limits.call_ms) / 1000
        self._spawner = Spawner(allowed_s + settings.hang_timeout)
        self._uploads = PartialUploads(settings.controller_size * 2**20)
        self._module_store = ModuleStore(
            settings.state_path / "controllers", settings.controller_disk * 2**20
        )
        self._built_files: dict[str, MemoryFile] = {}  # least recently used first
        self._building = asyncio.Lock()  # builds in parallel could take all the cores
        self._storing = asyncio.Lock()
        self._running = 0

    def claims(self, request: StreamRequest | Call) -> bool:
        """Return whether a request uploads a module, or sets `controller` or `controller_arg`."""
        if isinstance(request, StreamRequest):
            return bool(request.options.controller) or request.options.controller_arg is not None
        return isinstance(request, UploadController)

    async def answer(self, request: StreamRequest | Call, handle: RequestHandle) -> Answer:
        """Accept uploaded bytes, or generate under a controller, and return the last answer.

        A conversation's turn is refused, as is any option in `_UNSUPPORTED`, such as `tools`.
        """
        if isinstance(request, UploadController):
            return await self._upload(request, handle.caller.owner)
        assert isinstance(request, Generate | Chat | Turn)
        if not request.options.controller:
            raise InvalidRequest.of_field("controller_arg", "there is no controller to give it to")
        if isinstance(request, Turn):
            raise unsupported_in_conversation("controller")
        for name in _UNSUPPORTED:
            if getattr(request.options, name) != getattr(Options(), name):
                message = f"the option {name!r} is not supported under a controller"
                raise Unsupported(message, field=name)
        return await self._generate(request, handle)

    async def _upload(self, piece: UploadController, owner: str) -> Uploaded:
        """Accept some bytes of a WebAssembly module, and answer with how many have arrived.

        A module that is already stored counts as complete. A new one is stored only if it compiles.
        """
        self._check_allowed()
        if await asyncio.to_thread(self._module_store.touch, owner, piece.controller):
            return Uploaded(piece.id, piece.size)
        so_far = self._uploads.add(piece, owner)
        if (received := len(so_far)) == piece.size:
            wasm = bytes(so_far)
            try:
                await self._cached_or_built(piece.controller, lambda: self._compile(wasm))
            except ControllerFailed as error:
                raise InvalidRequest.of_field("controller", str(error)) from None
            async with self._storing:
                await asyncio.to_thread(self._module_store.write, owner, piece.controller, wasm)
        return Uploaded(piece.id, received)

    async def _generate(self, request: Generate | Chat, handle: RequestHandle) -> Finished:
        """Admit a request that names a controller, stream its output, and return its `Finished`.

        Raise Overloaded if `--controller-requests` such requests are already running.
        """
        self._check_allowed()
        options, settings, model = request.options, self._settings, await handle.use_model()
        ticket = await handle.issue_ticket(request, prompt_of(request))
        model.workers.check_can_serve()
        if not model.eos_tokens:
            raise Unsupported("this model has no end-of-turn token, which a controller needs")
        jobs = BranchJobs(handle, ticket, options)
        if self._running >= settings.controller_requests:
            raise Overloaded(
                f"{self._running} requests are under controllers, which is the limit "
                "(--controller-requests); try again shortly"
            )
        self._running += 1
        try:
            setup = await self._prepare_controller(request, ticket, handle.caller.owner, model)
            if not request.resume:
                handle.sink(Started(request.id, ticket))
            limits = ReplyLimits(
                ticket.max_tokens, model.context, model.eos_tokens, options.stop_tokens
            )
            sender = ChunkSender(
                request.id, handle.sink, request.resume.mark if request.resume else 0
            )
            text = handle.reply_text(request, ticket)
            handle.reply = reply = ControlledReply(
                setup, limits, text, self._spawner, jobs, sender, model
            )
            reply.pause(handle.paused)
            return await reply.run()
        finally:
            self._running -= 1

    async def stop(self) -> None:
        """Kill every controller's process, by killing the process that forks them."""
        await self._spawner.stop()

    def _check_allowed(self) -> None:
        """Raise Unsupported unless the daemon was started with `--allow-controllers`."""
        if not self._settings.allow_controllers:
            raise Unsupported("this daemon runs no controllers; start it with --allow-controllers")

    async def _prepare_controller(
        self, request: StreamRequest, ticket: Ticket, owner: str, model: LoadedModel
    ) -> ControllerSetup:
        """Return a request's `ControllerSetup`, building its machine code and token trie if needed.

        Raise InvalidRequest if the owner has not uploaded the module.
        """
        controller, settings = request.options.controller, self._settings
        assert controller
        argument = _encode_argument(request.options.controller_arg)
        if not await asyncio.to_thread(self._module_store.touch, owner, controller):
            raise InvalidRequest.of_field(
                "controller", "this user has no module with that id; upload it"
            )

        async def code() -> MemoryFile:
            """Read the stored module and compile it."""
            return await self._compile(
                await asyncio.to_thread(self._module_store.read, owner, controller)
            )

        def trie() -> Awaitable[MemoryFile]:
            """Build the trie of the model's vocabulary."""
            pieces = (model.text_info.token_bytes + [b""] * model.vocabulary_size)[
                : model.vocabulary_size
            ]
            return self._spawner.build_file(BuildTrie(pieces, model.eos_tokens[0]))

        return ControllerSetup(
            await self._cached_or_built(controller, code),
            await self._cached_or_built(model.fingerprint, trie),
            argument,
            ticket,
            request.options.priority,
            self._limits,
            settings.controller_steps,
            settings.controller_idle_steps,
        )

    def _compile(self, wasm: bytes) -> Awaitable[MemoryFile]:
        """Compile a WebAssembly module in another process, to a `MemoryFile` of machine code."""
        return self._spawner.build_file(Compile(wasm, self._limits))

    async def _cached_or_built(
        self, key: str, make: Callable[[], Awaitable[MemoryFile]]
    ) -> MemoryFile:
        """Return the compiled module or token trie cached under `key`, or build it with `make`.

        Builds run one at a time, and the `_KEPT_FILES` most recently used results are kept.
        """
        if not (file := self._built_files.pop(key, None)):
            async with self._building:
                file = self._built_files.pop(key, None) or await make()
        self._built_files[key] = file
        if len(self._built_files) > _KEPT_FILES:
            del self._built_files[next(iter(self._built_files))]
        return file


def _encode_argument(value: object) -> bytes:
    """Encode `controller_arg` for the controller: text as UTF-8, bytes as they are, or JSON."""
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidRequest.of_field(
            "controller_arg", f"it cannot be written as JSON ({error})"
        ) from None


def _limits_from(settings: Settings) -> Limits:
    """Convert the `--controller-*` settings to the `Limits` for a controller's process."""
    return Limits(
        step_ms=settings.controller_step_ms,
        late_steps=settings.controller_late_steps,
        init_ms=settings.controller_init_ms,
        compile_s=settings.controller_compile_timeout,
        memory_bytes=settings.controller_memory * 2**20,
        forks=settings.controller_forks,
        table_elements=settings.controller_table,
        stack_bytes=settings.controller_stack * 2**10,
        log_bytes=settings.controller_log * 2**10,
        storage_bytes=settings.controller_storage * 2**10,
        timer_ns=round(settings.controller_timer_ms * 1e6),
    )
