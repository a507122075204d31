"""A seated request: what it asks of each step, and what it makes of the logits."""

from itertools import takewhile

from laneway_abi.processes.plans import LaneEnd, LaneSettings, LaneStep
from laneway_abi.shared_memory.rings import RingWriter
from laneway_engine.contract import Logits, Span
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.logits import encode_logprobs
from laneway_engine.sampling.sampler import Sampler


class Lane:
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
        self._held: Logits | None = None  # the last token's logits, while the hook is undecided

    @property
    def owed(self) -> int:
        """Known tokens that this tick may yet compute. In decode there is one."""
        return 0 if self.ended else min(len(self.tokens), self.until) - self.computed

    @property
    def decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1

    def span(self, count: int, spare_rows: int, draft_limit: int) -> tuple[Span, int]:
        """Up to `count` owed tokens, and what the hook adds. Also the spare rows that takes."""
        start, known = self.computed, len(self.tokens)
        first_row = known - 1
        if self._score_from is not None and start < self._settings.prompt_tokens - 1:
            first_row = max(start, self._score_from - 1)
        end = min(start + count, first_row + 1 + spare_rows)
        tokens, spent = self.tokens[start:end], max(0, end - first_row - 1)

        self._forced = 0
        if end == known and not spent:
            proposal = self._proposal(min(spare_rows, self.until - known), draft_limit)
            self._forced = len(proposal.forced)
            tokens += [*proposal.forced, *proposal.draft]
            spent = start + len(tokens) - known
            if self._settings.logprobs is None and not self.logits_ring:
                first_row += self._forced
        return Span(self.number, tokens, max(0, start + len(tokens) - first_row)), spent

    def _proposal(self, room: int, draft_limit: int) -> Proposal:
        forced, draft = self.hook.propose(self.tokens, draft_limit)
        if forced:  # a token that ends the reply is left to a draw, so nothing is computed past it
            forced = list(takewhile(lambda token: not self._end_at(token), forced))
        return Proposal(forced[:room], draft[: max(0, min(draft_limit, room - len(forced)))])

    def commit(self, span: Span, rows: Logits, out: RingWriter) -> LaneStep:
        """Afterwards `computed` may be short of the span's end, if a draft was wrong."""
        settings, start, known = self._settings, self.computed, len(self.tokens)
        end = start + len(span.tokens)
        first_row = end - span.logit_rows
        report = LaneStep(self.number, end)

        for position in range(first_row, min(end, known - 1)):
            words = self._scores(rows[position - first_row], self.tokens[position + 1])
            report.prompt_scores += out.write_tokens(words)
        if not settings.max_tokens and end >= known - 1:
            report.end = "length"

        for position in range(known - 1, end if settings.max_tokens else 0):
            proposed = span.tokens[position + 1 - start] if position + 1 < end else None
            if proposed is not None and position + 1 - known < self._forced:
                token = proposed
            elif self.hook.undecided:
                self._held = rows[position - first_row :].copy()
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
            report.computed, report.end = position + 1, self._end_at(token)
            if report.end:
                break
            self.tokens.append(token)
            if settings.logprobs is not None:
                report.scores += out.write_tokens(self._scores(rows[position - first_row], token))
            if self.logits_ring:
                report.logits.append(self.logits_ring.write_row(rows[position - first_row]))
            if len(self.tokens) == settings.prompt_tokens + settings.max_tokens:
                report.end = "length"
            if report.end or token != proposed:
                break

        report.tokens = out.write_tokens(self.tokens[known:])
        self.computed, self.ended = report.computed, report.end is not None
        return report

    def settle(self, out: RingWriter) -> LaneStep | None:
        """Makes the draw that a late hook held up, which needs no forward pass."""
        if self._held is None or self.hook.undecided:
            return None
        rows, self._held = self._held, None
        self.computed -= 1
        return self.commit(Span(self.number, self.tokens[-1:], 1), rows, out)

    def _end_at(self, token: int) -> LaneEnd | None:
        """A token that ends the reply is no part of it."""
        if token in self._settings.stop_tokens:
            return "stop_token"
        return "eos" if token in self._settings.eos_tokens else None

    def _scores(self, row: Logits, token: int) -> list[int]:
        return encode_logprobs(self._family, row, token, self._settings.logprobs or 0)
