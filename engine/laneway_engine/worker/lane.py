"""A lane says which tokens each step computes for its job, and turns their logits into a reply."""

from itertools import takewhile

from laneway_abi.processes.plans import LaneEnd, LaneSettings, LaneStep
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.contract import Logits, Span
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.logits import encode_logprobs
from laneway_engine.sampling.sampler import Sampler


class Lane:
    """A lane holds one job's tokens, sampler and hook in a worker, and draws its reply.

    For each step, `Worker` runs the tokens from `plan_span` and passes their logits to `commit`.
    The engine holds the KV of the first `computed` tokens, in the sequence of the same `number`.
    Each plan sets `until`, the length to which that sequence may grow, and `urgent`.
    """

    indivisible = False  # a step must have all of the lane's tokens, or none

    def __init__(
        self,
        number: int,
        tokens: list[int],
        computed: int,
        settings: LaneSettings,
        family: KernelFamily,
        *,
        score_from: int | None = None,
        logits_ring: RingWriter | None = None,
        hook: Hook | None = None,
    ) -> None:
        self.number = number
        self.tokens = tokens
        self.computed = computed
        self.logits_ring = logits_ring
        self.until = computed
        self.urgent = False
        self.ended = False
        self._settings = settings
        self._family = family
        self._sampler = Sampler(family, settings)
        self._score_from = score_from
        self.hook = hook or Hook()
        self._forced = 0  # how many of the span's proposed tokens are forced
        self._held_logits: Logits | None = None  # the last token's, until its mask comes

    @property
    def tokens_owed(self) -> int:
        """Return how many of the lane's tokens still need a forward pass, within `until`.

        That is at most 1 in decode, and 0 once the lane has ended.
        """
        return 0 if self.ended else min(len(self.tokens), self.until) - self.computed

    @property
    def decoding(self) -> bool:
        """Return whether only the last token is left to compute, so that prefill is over."""
        return self.computed == len(self.tokens) - 1

    def plan_span(self, count: int, spare_rows: int, draft_limit: int) -> tuple[Span, int]:
        """Return the span of tokens for the next step, and how many of `spare_rows` it uses.

        The span has up to `count` uncomputed tokens. If they reach the last known token, and the
        step reports no log-probabilities of the prompt, then the hook's forced tokens and up to
        `draft_limit` drafted ones follow, beyond `count`.

        `spare_rows` is how many rows of logits the step has left. Each forced or drafted token uses
        one, as does each prompt token whose log-probability is wanted, and the span is cut to fit.
        """
        start, known = self.computed, len(self.tokens)
        first_row = known - 1
        if self._score_from is not None and start < self._settings.prompt_tokens - 1:
            first_row = max(start, self._score_from - 1)
        end = min(start + count, first_row + 1 + spare_rows)
        tokens, spent = self.tokens[start:end], max(0, end - first_row - 1)

        self._forced = 0
        if end == known and not spent:
            proposal = self._take_proposal(min(spare_rows, self.until - known), draft_limit)
            self._forced = len(proposal.forced)
            tokens += [*proposal.forced, *proposal.draft]
            spent = start + len(tokens) - known
            if self._settings.logprobs is None and not self.logits_ring:
                first_row += self._forced
        return Span(self.number, tokens, max(0, start + len(tokens) - first_row)), spent

    def _take_proposal(self, room: int, draft_limit: int) -> Proposal:
        """Return the hook's forced and drafted tokens, cut to at most `room` in all."""
        forced, draft = self.hook.propose(self.tokens, draft_limit)
        if forced:  # a token that ends the reply is left to a draw, so nothing is computed past it
            forced = list(takewhile(lambda token: not self._end_reason(token), forced))
        return Proposal(forced[:room], draft[: max(0, min(draft_limit, room - len(forced)))])

    def commit(self, span: Span, rows: Logits, out: RingWriter) -> LaneStep:
        """Draw the lane's next tokens from a step's logits, `rows`, and return a `LaneStep`.

        Forced tokens are accepted, and drafted ones while they match the draw. New tokens and any
        log-probabilities go to the ring `out`. Afterwards `computed` may be short of the span's
        end, if a draft was wrong or the reply ended.
        """
        settings, start, known = self._settings, self.computed, len(self.tokens)
        end = start + len(span.tokens)
        first_row = end - span.logit_rows
        report = LaneStep(self.number, end)

        for position in range(first_row, min(end, known - 1)):
            words = self._encode_logprobs(rows[position - first_row], self.tokens[position + 1])
            report.prompt_scores += out.write_tokens(words)
        if not settings.max_tokens and end >= known - 1:
            report.end = "length"

        for position in range(known - 1, end if settings.max_tokens else 0):
            proposed = span.tokens[position + 1 - start] if position + 1 < end else None
            if proposed is not None and position + 1 - known < self._forced:
                token = proposed
            elif self.hook.awaiting_mask:
                self._held_logits = rows[position - first_row :].copy()
                break
            else:
                mask = self.hook.mask(self.tokens)
                if self.hook.failure:
                    report.computed = position + 1
                    report.end, report.failure = "failed", self.hook.failure
                    break
                token = self._sampler.draw(
                    rows[position - first_row], self.tokens, mask, self.hook.draw_number
                )
            report.computed, report.end = position + 1, self._end_reason(token)
            if report.end:
                break
            self.tokens.append(token)
            if settings.logprobs is not None:
                report.scores += out.write_tokens(
                    self._encode_logprobs(rows[position - first_row], token)
                )
            if self.logits_ring:
                report.logits.append(self.logits_ring.write_row(rows[position - first_row]))
            if len(self.tokens) == settings.prompt_tokens + settings.max_tokens:
                report.end = "length"
            if report.end or token != proposed:
                break

        report.tokens = out.write_tokens(self.tokens[known:])
        self.computed, self.ended = report.computed, report.end is not None
        return report

    def finish_waiting_draw(self, out: RingWriter) -> LaneStep | None:
        """Draw the token that was waiting for a controller's mask, and return its `LaneStep`.

        The lane kept its logits, so no forward pass is needed. Return None if no draw is waiting,
        or its mask has not arrived.
        """
        if self._held_logits is None or self.hook.awaiting_mask:
            return None
        rows, self._held_logits = self._held_logits, None
        self.computed -= 1
        return self.commit(Span(self.number, self.tokens[-1:], 1), rows, out)

    def _end_reason(self, token: int) -> LaneEnd | None:
        """Return "stop_token" or "eos" if this token would end the reply, and otherwise None.

        A token that ends the reply is no part of it.
        """
        if token in self._settings.stop_tokens:
            return "stop_token"
        return "eos" if token in self._settings.eos_tokens else None

    def _encode_logprobs(self, row: Logits, token: int) -> list[int]:
        """Return the log-probabilities of `token` and the likeliest tokens, as 32-bit words."""
        return encode_logprobs(self._family, row, token, self._settings.logprobs or 0)
