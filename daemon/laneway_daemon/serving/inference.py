"""The requests that need the model: generate, chat, score, tokenize and detokenize."""

from contextlib import ExitStack

from laneway_abi.answers import Answer, Finished, Scores, Started, Text, Tokens
from laneway_abi.errors import InvalidRequest
from laneway_abi.options import Options, Priority
from laneway_abi.plans import LaneSettings
from laneway_abi.requests import (
    Chat,
    Detokenize,
    Generate,
    Message,
    Prompt,
    Score,
    StreamRequest,
    Ticket,
    Tokenize,
)
from laneway_daemon.scheduler.job import Job
from laneway_daemon.serving import admission
from laneway_daemon.serving.budgets import LogitsBudget
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.model import Model
from laneway_daemon.serving.streams import Stream
from laneway_daemon.settings import Settings
from laneway_daemon.text.messages import Decode, Decoded, EncodeChat, Encoded, EncodeText
from laneway_daemon.text.reply import ReplyText
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.crew import Crew


class Inference:
    def __init__(self, settings: Settings, model: Model, text: TextService, crew: Crew) -> None:
        self.model = model
        self._sharing = settings.share_prefixes
        self._text, self._crew = text, crew
        self._logits_budget = LogitsBudget()

    async def answer(
        self, request: Generate | Chat | Score | Tokenize | Detokenize, exchange: Exchange
    ) -> Answer:
        match request:
            case Generate():
                return await self.stream(
                    request, await self.ticket(request, request.prompt), exchange
                )
            case Chat():
                return await self.stream(
                    request, await self.ticket(request, tuple(request.messages)), exchange
                )
            case Score():
                return await self._score(request, exchange)
            case Tokenize():
                encoded = await self._text.perform(
                    EncodeText(request.text, None), "normal", Encoded
                )
                return Tokens(request.id, encoded.tokens)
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
        encoded = await self._encode(prompt, request.options.priority)
        return admission.issue_ticket(encoded, request.options, self.model, revision)

    async def stream(self, request: StreamRequest, ticket: Ticket, exchange: Exchange) -> Finished:
        options = request.options
        settings = admission.lane_settings(ticket, options, self.model)
        with ExitStack() as stack:
            stream = self._open(ticket.prompt, settings, options, exchange)
            if options.logits:
                stream.job.logits_slots = stack.enter_context(
                    self._logits_budget.ring(self.model.vocabulary)
                )
            if (
                options.prompt_logprobs
                and len(ticket.prompt) > 1
                and not (request.resume and request.resume.reply)
            ):
                stream.job.score_from = 1
            if request.resume:
                stream.replay(request.resume.reply)
            else:
                exchange.sink(Started(request.id, ticket))
            return await stream.run(ticket.prompt_characters)

    async def _score(self, request: Score, exchange: Exchange) -> Scores | Finished:
        prompt = await self._encode(request.prompt, request.priority)
        admission.check_prompt(prompt, self.model)
        settings = LaneSettings(prompt_tokens=prompt.count, max_tokens=0)
        stream = self._open(prompt.tokens, settings, Options(priority=request.priority), exchange)
        stream.job.score_from = 1 if prompt.count > 1 else None
        finished = await stream.run(prompt.characters)
        if finished.finish_reason == "cancelled":
            return finished
        return Scores(request.id, [score.logprob for score in finished.last.prompt_logprobs])

    def _open(
        self, prompt: list[int], settings: LaneSettings, options: Options, exchange: Exchange
    ) -> Stream:
        self._crew.check_can_serve()
        caller = exchange.caller
        domain = {"user": caller.owner, "all": None, "off": object()}[self._sharing]
        job = Job(
            settings,
            options.priority,
            caller.client,
            domain,
            exchange.arrived_s,
            paused=exchange.paused,
        )
        job.append(prompt)
        text = ReplyText(
            self.model.text.token_bytes,
            [options.stop] if isinstance(options.stop, str) else options.stop,
        )
        exchange.stream = Stream(
            exchange.id, job, text, options.buffer_tokens, self._crew, exchange.sink
        )
        return exchange.stream

    async def _encode(self, prompt: Prompt | tuple[Message, ...], priority: Priority) -> Encoded:
        context = self.model.context
        if isinstance(prompt, tuple):
            return await self._text.perform(EncodeChat(list(prompt), context), priority, Encoded)
        if isinstance(prompt, list):
            pieces = self.model.text.token_bytes
            spelt = b"".join(pieces[token] for token in prompt[:context] if token < len(pieces))
            return Encoded(prompt, len(prompt), len(spelt.decode(errors="replace")))
        if not prompt:  # though a tokenizer might make a BOS of it
            raise InvalidRequest("prompt: it is empty; give at least one token")
        return await self._text.perform(EncodeText(prompt, context), priority, Encoded)
