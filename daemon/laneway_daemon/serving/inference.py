"""Answers the requests that need a loaded model: streams, scores, and calls on its tokenizer."""

import secrets
from array import array
from contextlib import ExitStack

from laneway_abi.errors import InvalidRequest
from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol.answers import (
    Answer,
    Finished,
    Scores,
    Started,
    Text,
    TokenCount,
    Tokens,
    Vocabulary,
)
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import (
    Chat,
    CountTokens,
    Detokenize,
    Generate,
    GetVocabulary,
    Message,
    ModelCall,
    Prompt,
    Score,
    StreamRequest,
    Ticket,
    Tokenize,
)
from laneway_daemon.controllers.controllers import Controllers
from laneway_daemon.scheduler.job import Job
from laneway_daemon.serving import admission
from laneway_daemon.serving.budgets import LogitsBudget
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.instance import Instance
from laneway_daemon.serving.streams import Stream
from laneway_daemon.settings import Settings
from laneway_daemon.text.messages import (
    BuildGrammar,
    Built,
    Decode,
    Decoded,
    EncodeChat,
    Encoded,
    EncodeText,
)
from laneway_daemon.text.reasoning import Phase, ReasoningSplitter
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.text.tool_calls import CallParser

_PROMPT_END_TOKENS = 16  # enough to spell a tag


class Inference:
    def __init__(
        self,
        settings: Settings,
        instance: Instance,
        logits_budget: LogitsBudget,
        controllers: Controllers,
    ) -> None:
        assert instance.model
        self.model = instance.model
        self._sharing = settings.share_prefixes
        self._text, self._workers = instance.text, instance.workers
        self._logits_budget, self._controllers = logits_budget, controllers
        self._instance = instance

    async def answer(self, request: Generate | Chat | ModelCall, exchange: Exchange) -> Answer:
        match request:
            case Generate() if request.options.tools:
                raise InvalidRequest.of_field(
                    "tools", "a raw prompt has no template for them; use chat"
                )
            case Generate():
                ticket = await self.ticket(request, request.prompt)
                return await self.stream(request, ticket, exchange)
            case Chat():
                ticket = await self.ticket(request, tuple(request.messages))
                return await self.stream(request, ticket, exchange)
            case Score():
                return await self._score(request, exchange)
            case Tokenize():
                task = EncodeText(request.text, None)
                encoded = await self._text.perform(task, "normal", Encoded)
                return Tokens(request.id, encoded.tokens)
            case CountTokens():
                counted = await self._encode(tuple(request.messages), request.options)
                return TokenCount(request.id, counted.count)
            case GetVocabulary():
                spellings = list(map(self.model.spell, range(self.model.vocabulary)))
                return Vocabulary(request.id, spellings)
            case Detokenize():
                admission.check_tokens("tokens", request.tokens, self.model)
                decoded = await self._text.perform(Decode(request.tokens), "normal", Decoded)
                return Text(request.id, decoded.text)

    async def ticket(
        self, request: StreamRequest, prompt: Prompt | tuple[Message, ...], revision: int = 0
    ) -> Ticket:
        if request.resume:
            admission.check_resume(request.resume, self.model)
            return request.resume.ticket
        encoded = await self._encode(prompt, request.options)
        return admission.issue_ticket(encoded, request.options, self.model, revision)

    async def stream(self, request: StreamRequest, ticket: Ticket, exchange: Exchange) -> Finished:
        options = request.options
        reasoning = None if isinstance(request, Generate) else self._reasoning(ticket.prompt)
        if admission.is_controlled(options):
            text = ReplyText(self.model.text.token_bytes, options.stop_strings, reasoning)
            self._workers.check_can_serve()
            return await self._controllers.run(
                request, ticket, exchange, self._instance, text, self._domain(exchange)
            )
        phase = reasoning.phase if reasoning else Phase.ANSWER
        grammar, calls = await self._constrain(options, ticket, phase)
        settings = admission.lane_settings(ticket, options, self.model, grammar)
        with ExitStack() as stack:
            stream = self._open(ticket.prompt, settings, options, exchange, reasoning, calls)
            if options.logits:
                stream.job.logits_slots = stack.enter_context(
                    self._logits_budget.ring(self.model.vocabulary)
                )
            has_first_chunk = request.resume and request.resume.reply
            if options.prompt_logprobs and len(ticket.prompt) > 1 and not has_first_chunk:
                stream.job.score_from = 1
            if request.resume:
                stream.replay(request.resume.reply)
            else:
                exchange.sink(Started(request.id, ticket))
            return await stream.run(ticket.prompt_characters)

    async def _score(self, request: Score, exchange: Exchange) -> Scores | Finished:
        options = Options(priority=request.priority)
        prompt = await self._encode(request.prompt, options)
        admission.check_prompt(prompt, self.model)
        settings = LaneSettings(prompt_tokens=prompt.count, max_tokens=0)
        stream = self._open(prompt.tokens, settings, options, exchange)
        stream.job.score_from = 1 if prompt.count > 1 else None
        finished = await stream.run(prompt.characters)
        if finished.finish_reason == "cancelled":
            return finished
        return Scores(request.id, [score.logprob for score in finished.last.prompt_logprobs])

    def _open(
        self,
        prompt: list[int],
        settings: LaneSettings,
        options: Options,
        exchange: Exchange,
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
    ) -> Stream:
        self._workers.check_can_serve()
        job = Job(
            settings,
            options.priority,
            exchange.caller.client,
            self._domain(exchange),
            exchange.arrived_s,
            paused=exchange.paused,
        )
        job.append(prompt)
        text = ReplyText(self.model.text.token_bytes, options.stop_strings, reasoning, calls)
        exchange.stream = Stream(
            exchange.id, job, text, options.buffer_tokens, self._workers, exchange.sink
        )
        return exchange.stream

    def _domain(self, exchange: Exchange) -> str:
        """Within which its prefixes are shared."""
        caller = exchange.caller
        own = f"{caller.owner} {caller.tenant}"
        return {"user": own, "all": "", "off": secrets.token_hex(16)}[self._sharing]

    async def _constrain(
        self, options: Options, ticket: Ticket, phase: Phase
    ) -> tuple[str | None, CallParser | None]:
        """The reply's grammar, which is known to compile, and the parser of its calls."""
        if not admission.needs_grammar(options, self.model):
            return None, None
        built = await self._text.perform(BuildGrammar(options, phase), options.priority, Built)
        if not built.tool_form:
            return built.grammar, None
        salt = array("Q", [ticket.seed, options.branch, *ticket.prompt]).tobytes()
        calls = CallParser(built.tool_form, salt, must_call=options.tool_choice != "auto")
        return built.grammar, calls

    def _reasoning(self, prompt: list[int]) -> ReasoningSplitter | None:
        tags = self.model.text.reasoning_tags
        return tags and ReasoningSplitter(tags, self.model.text_of(prompt[-_PROMPT_END_TOKENS:]))

    async def _encode(self, prompt: Prompt | tuple[Message, ...], options: Options) -> Encoded:
        context, priority = self.model.context, options.priority
        if isinstance(prompt, tuple):
            task = EncodeChat(list(prompt), context, options.think, options.tools)
            return await self._text.perform(task, priority, Encoded)
        if isinstance(prompt, str) and prompt:  # a tokenizer might make a BOS of an empty one
            return await self._text.perform(EncodeText(prompt, context), priority, Encoded)
        tokens = [] if isinstance(prompt, str) else prompt
        return Encoded(tokens, len(tokens), len(self.model.text_of(tokens[:context])))
