"""A request's handle takes it through the daemon: its model, prompt, ticket and reply."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

from msgspec.structs import replace

from laneway_abi.errors import Error
from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import answers as a
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.records import FinishReason
from laneway_daemon.backend import Caller, Sink, last_answer
from laneway_daemon.scheduler.job import Job
from laneway_daemon.serving import admission
from laneway_daemon.serving.budgets import LogitsBudget
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.presets import fill_options
from laneway_daemon.serving.prompts import (
    AnyPrompt,
    ChatPrompt,
    InfillPrompt,
    chat_task,
    continued_message,
    infill_task,
    prompt_of,
)
from laneway_daemon.serving.streams import Stream
from laneway_daemon.text import messages as tasks
from laneway_daemon.text.reasoning import Phase, ReasoningSplitter, continued_phase
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.text.tool_calls import CallParser

_PROMPT_END_TOKENS = 16  # enough to spell a tag


class RunningReply(Protocol):
    """This is the interface by which a `RequestHandle` ends or pauses a reply in progress.

    `Stream` and `ControlledReply` implement it.
    """

    def end(self, reason: FinishReason) -> None:
        """Stop generating, and finish the reply with what it has."""

    def pause(self, paused: bool) -> None:
        """Stop generating while the client is not reading, or go on again."""

    def release_rows(self, count: int) -> None:
        """Record that the client has finished with the logits of the first `count` tokens."""


class RequestHandle:
    """This runs one request in a task, and holds its model and reply until its last answer.

    `Service.submit` makes it, and the front door cancels or pauses the request through it. Its
    other methods do the work: they load the model, tokenize, issue the ticket and open the
    `Stream`.
    """

    model: LoadedModel  # once `use_model` has returned

    def __init__(
        self,
        request_id: int,
        caller: Caller,
        sink: Sink,
        cache_domain: str,
        model_in_use: Callable[[], AbstractAsyncContextManager[LoadedModel]],
        logits_budget: LogitsBudget,
    ) -> None:
        self.id, self.caller, self.sink, self.cache_domain = request_id, caller, sink, cache_domain
        self.arrived_s = time.monotonic()
        self.reply: RunningReply | None = None
        self.paused = False
        self._model_in_use, self._logits_budget = model_in_use, logits_budget
        self._held = AsyncExitStack()  # what the request keeps until it ends
        self._abort: Error | None = None

    def start(
        self, work: Callable[[], Awaitable[a.Answer]], on_end: Callable[[a.Answer], None]
    ) -> None:
        """Run `work` in a task, and give its last answer to `on_end` and then to the front door.

        There is such an answer even if `work` raises or is cancelled.
        """

        async def run() -> a.Answer:
            async with self._held:
                return await work()

        def conclude(task: asyncio.Task[a.Answer]) -> None:
            """Deliver the request's last answer, once its task is done."""
            aborted = self._abort and a.Failed.from_error(self.id, self._abort)
            answer = aborted or last_answer(self.id, task)
            on_end(answer)
            self.sink(answer)

        self.task = asyncio.create_task(run())
        self.task.add_done_callback(conclude)

    def cancel(self) -> None:
        """Stop the request's work. Its last answer still follows."""
        if self.reply:
            self.reply.end("cancelled")
        else:
            self.task.cancel()

    def abort(self, error: Error) -> None:
        """Stop the request's work, and make `error` its last answer."""
        self._abort = error
        self.cancel()

    def pause(self, paused: bool) -> None:
        """Stop generating while the client is not reading, or go on again."""
        self.paused = paused
        if self.reply:
            self.reply.pause(paused)

    def release_rows(self, count: int) -> None:
        """Record that the client has finished with the logits of the first `count` tokens."""
        if self.reply:
            self.reply.release_rows(count)

    def spell(self, token: int) -> bytes:
        """Return a token's bytes in the request's model."""
        return self.model.spell(token)

    async def use_model(self) -> LoadedModel:
        """Wait until the request's model is loaded, and keep it loaded until the request ends."""
        self.model = await self._held.enter_async_context(self._model_in_use())
        return self.model

    async def answer(self, request: r.Generate | r.Chat | r.ModelCall) -> a.Answer:
        """Do all the work of a request that needs only a model, and return its last answer.

        That is a `Generate`, `Chat`, `Score`, `Tokenize`, `Detokenize`, `CountTokens`,
        `RenderChat` or `GetVocabulary`.
        """
        model = await self.use_model()
        match request:
            case r.Generate() | r.Chat():
                ticket = await self.issue_ticket(request, prompt_of(request))
                return await (await self.open_stream(request, ticket)).run()
            case r.Score():
                return await self._score(request)
            case r.Tokenize():
                task = tasks.EncodeText(
                    request.text, None, request.add_special, request.parse_special
                )
                encoded = await model.text.perform(task, "normal", tasks.Encoded)
                return a.Tokens(self.id, encoded.tokens)
            case r.CountTokens():
                options = admission.with_date(request.options)
                renders = isinstance(request, r.RenderChat)
                got = await self._encode(ChatPrompt(request.messages), options, with_text=renders)
                return a.Text(self.id, got.text) if renders else a.TokenCount(self.id, got.count)
            case r.GetVocabulary():
                return a.Vocabulary(self.id, list(map(model.spell, range(model.vocabulary_size))))
            case r.Detokenize(tokens=tokens):
                admission.check_tokens("tokens", tokens, model)
                decoded = await model.text.perform(tasks.Decode(tokens), "normal", tasks.Decoded)
                return a.Text(self.id, decoded.text)

    async def issue_ticket(
        self, request: r.StreamRequest, prompt: AnyPrompt, revision: int = 0
    ) -> r.Ticket:
        """Tokenize and check the prompt, and return a ticket with the seed, length and date.

        A resumed request brings its own ticket, which is checked instead. `revision` is that of the
        conversation, for a turn.
        """
        if request.resume:
            return admission.renew_ticket(request.resume, self.model)
        options = admission.with_date(request.options)
        encoded = await self._encode(prompt, options)
        return admission.issue_ticket(encoded, options, self.model, revision)

    async def open_stream(self, request: r.StreamRequest, ticket: r.Ticket) -> Stream:
        """Build the grammar and the job for a ticket, and return a `Stream` that is ready to run.

        The client is sent `Started`, unless it is resuming. In that case the stream takes in the
        tokens that the client already has.
        """
        options, resume = request.options, request.resume
        grammar, calls = await self._build_grammar(request, ticket)
        settings = admission.lane_settings(ticket, options, self.model, grammar)
        if splitter := self._reasoning_splitter(request, ticket):
            limit = admission.reasoning_limit(ticket, options, self.model, splitter.phase, grammar)
            settings = replace(settings, reasoning_limit=limit)
        if (
            isinstance(request, r.Generate)
            and request.suffix is not None
            and not options.ignore_eos
        ):
            settings = replace(settings, eos_tokens=settings.eos_tokens + self.model.infill_ends)
        text = self.reply_text(request, ticket, calls)
        stream = self._new_stream(ticket.prompt, ticket.prompt_characters, settings, options, text)
        if options.logits:
            ring = self._logits_budget.ring(self.model.vocabulary_size)
            stream.job.logits_slots = self._held.enter_context(ring)
        has_first_chunk = resume and resume.reply
        if options.prompt_logprobs and len(ticket.prompt) > 1 and not has_first_chunk:
            stream.job.score_from = 1
        if resume:
            stream.replay(resume.reply)
        else:
            self.sink(a.Started(self.id, ticket))
        return stream

    def reply_text(
        self, request: r.StreamRequest, ticket: r.Ticket, calls: CallParser | None = None
    ) -> ReplyText:
        """Return a decoder of the reply's tokens into text, reasoning and tool calls."""
        info = self.model.text_info
        stops = fill_options(request.options, self.model.preset).stop_strings
        reasoning = self._reasoning_splitter(request, ticket)
        return ReplyText(info.token_bytes, stops, reasoning, calls, info.control_text)

    async def _score(self, request: r.Score) -> a.Scores | a.Finished:
        """Return `Scores` with the log-probability of each prompt token after the first.

        If the request is cancelled while it runs, return `Finished` instead.
        """
        options = Options(priority=request.priority)
        prompt = await self._encode(request.prompt, options)
        admission.check_prompt(prompt, self.model)
        settings = LaneSettings(prompt_tokens=prompt.count, max_tokens=0)
        no_text = ReplyText([], [])
        stream = self._new_stream(prompt.tokens, prompt.characters, settings, options, no_text)
        stream.job.score_from = 1 if prompt.count > 1 else None
        finished = await stream.run()
        if finished.finish_reason == "cancelled":
            return finished
        return a.Scores(self.id, [score.logprob for score in finished.last.prompt_logprobs])

    def _new_stream(
        self,
        prompt: list[int],
        prompt_characters: int,
        settings: LaneSettings,
        options: Options,
        text: ReplyText,
    ) -> Stream:
        """Make the request's job, and the stream that carries its output to the client."""
        workers, client = self.model.workers, self.caller.client
        workers.check_can_serve()
        job = Job(
            settings,
            options.priority,
            client,
            self.cache_domain,
            self.arrived_s,
            paused=self.paused,
            message_ends=self.model.eos_tokens,
        )
        job.append(prompt)
        self.reply = stream = Stream(
            self.id, job, prompt_characters, text, options.buffer_tokens, workers, self.sink
        )
        return stream

    async def _build_grammar(
        self, request: r.StreamRequest, ticket: r.Ticket
    ) -> tuple[str | None, CallParser | None]:
        """Have a text process build the reply's grammar, and return it with a tool call parser.

        The parser is None if the reply can have no tool calls, and both are None if it needs no
        grammar.
        """
        options = request.options
        if not admission.needs_grammar(options, self.model):
            return None, None
        reasoning = self._reasoning_splitter(request, ticket)
        task = tasks.BuildGrammar(options, reasoning.phase if reasoning else Phase.ANSWER)
        built = await self.model.text.perform(task, options.priority, tasks.BuiltGrammar)
        if not built.tool_form:
            return built.grammar, None
        salt = array("Q", [ticket.seed, options.branch, *ticket.prompt]).tobytes()
        must_call = options.tool_choice != "auto"
        calls = CallParser(built.tool_form, salt, built.parameter_types, must_call=must_call)
        return built.grammar, calls

    def _reasoning_splitter(
        self, request: r.StreamRequest, ticket: r.Ticket
    ) -> ReasoningSplitter | None:
        """Return a splitter that separates the model's reasoning from its answer.

        Return None for a `Generate` request, or if the model has no reasoning tags.
        """
        if isinstance(request, r.Generate) or not (tags := self.model.text_info.reasoning_tags):
            return None
        prompt_end = self.model.text_of(ticket.prompt[-_PROMPT_END_TOKENS:])
        constrained = admission.needs_grammar(request.options, self.model)
        begun = isinstance(request, r.Chat) and continued_message(request.messages, request.options)
        phase = continued_phase(tags, begun.reasoning or "", begun.text) if begun else None
        return ReasoningSplitter(tags, prompt_end, constrained=constrained, continued=phase)

    async def _encode(
        self, prompt: AnyPrompt, options: Options, *, with_text: bool = False
    ) -> tasks.Encoded:
        """Turn any kind of prompt into tokens. A chat first goes through the model's template."""
        model, priority = self.model, options.priority
        if isinstance(prompt, ChatPrompt):
            chat = replace(chat_task(prompt, options, model), with_text=with_text)
            return await model.text.perform(chat, priority, tasks.Encoded)
        if isinstance(prompt, InfillPrompt):
            infill = infill_task(prompt, options, model)
            return await model.text.perform(infill, priority, tasks.Encoded)
        if isinstance(prompt, str) and prompt:  # a tokenizer might make a BOS of an empty one
            text = tasks.EncodeText(prompt, model.context)
            return await model.text.perform(text, priority, tasks.Encoded)
        tokens = [] if isinstance(prompt, str) else prompt
        return tasks.Encoded(tokens, len(tokens), len(model.text_of(tokens[: model.context])))
