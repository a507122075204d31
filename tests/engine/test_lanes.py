"""A lane's hook, and how the pacer fills a step."""

import pytest

from laneway_abi.processes.plans import EXTRA_ROWS, LaneSettings
from laneway_abi.protocol.options import Temperature
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingWriter, new_shape, ring_bytes
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.hooks.speculation import SpeculationHook
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.worker.lane import Lane
from laneway_engine.worker.pacer import Pacer
from tests.support import tiny

PROMPT = [5, 6, 7, 8]


class Scripted(Hook):
    def __init__(self, propose=lambda reply: Proposal(), allowed=None):
        self._propose, self._allowed = propose, allowed

    def propose(self, tokens, draft_limit):
        return self._propose(tokens[len(PROMPT) :])

    def mask(self, tokens):
        return self._allowed and sum(1 << token for token in self._allowed).to_bytes(38, "little")


@pytest.fixture
def generate(tiny_model, cache_dir):
    def run(hook=None, prompt=PROMPT, max_tokens=24, temperature=0.1, **settings):
        """The reply, the number of steps, and why it ended."""
        engine = tiny.load_engine(tiny_model, cache_dir, KernelFamily())
        shape = new_shape(256, 48)
        out = RingWriter(shape, Region.private(ring_bytes(shape)))
        settings = LaneSettings(len(prompt), max_tokens, [Temperature(temperature)], **settings)
        lane = Lane(1, list(prompt), 0, settings, KernelFamily(), hook=hook)
        lane.until, steps = len(prompt) + max_tokens - 1, 0
        while lane.tokens_owed:
            span, _ = lane.plan_span(lane.tokens_owed, EXTRA_ROWS, EXTRA_ROWS)
            report = lane.commit(span, engine.step([span]), out)
            engine.cut(1, report.computed)
            steps += 1
        return lane.tokens[len(prompt) :], steps, report.end

    return run


def test_right_drafts_save_steps_and_wrong_ones_change_nothing(generate):
    plain, steps, _ = generate(temperature=1)
    right = Scripted(lambda reply: Proposal(draft=plain[len(reply) :][:5]))
    half_right = Scripted(lambda reply: Proposal(draft=[plain[len(reply)], 300, 300]))
    assert steps == 24
    assert generate(right, temperature=1) == (plain, 4, "length")
    assert generate(half_right, temperature=1) == (plain, 12, "length")


def test_a_stop_token_inside_a_draft_ends_the_reply_there(generate):
    plain, _, _ = generate(temperature=1)
    hook = Scripted(lambda reply: Proposal(draft=plain[len(reply) :]))
    assert generate(hook, temperature=1, stop_tokens=[plain[9]]) == (
        plain[: plain.index(plain[9])],
        1,
        "stop_token",
    )


@pytest.mark.parametrize("logprobs", [None, 2])
def test_forced_tokens_are_appended_in_one_step_as_if_they_were_prompt(generate, logprobs):
    forced = [40, 41, 42]
    hook = Scripted(lambda reply: Proposal(forced=[] if reply else forced))
    rest, _, _ = generate(prompt=PROMPT + forced, max_tokens=21, temperature=0)
    assert generate(hook, temperature=0, logprobs=logprobs) == (forced + rest, 21, "length")


def test_a_mask_limits_every_draw(generate):
    assert set(generate(Scripted(allowed=[10, 20]), temperature=2)[0]) == {10, 20}


def lane(number, computed, owed, *, urgent=False, **extras):
    length = computed + owed
    made = Lane(number, [0] * length, computed, LaneSettings(length, 100), KernelFamily(), **extras)
    made.until, made.urgent = length + 50, urgent
    return made


def counts(pacer, lanes, *, short):
    return {lane.number: len(span.tokens) for lane, span in pacer.compose(lanes, short=short)}


@pytest.fixture
def pacer():
    return Pacer(attention_parity=1000, prefill_chunk=256, floor_s=0.004)


def test_a_long_step_has_every_decode_and_one_chunk_of_prefill(pacer):
    lanes = [lane(1, 0, 100), lane(2, 50, 1), lane(3, 0, 900), lane(4, 0, 900), lane(5, 70, 1)]
    assert counts(pacer, lanes, short=False) == {2: 1, 5: 1, 1: 100, 3: 156}


def test_a_short_step_takes_fewer_tokens_when_they_are_deep_or_prove_slow(pacer):
    def settled(seconds_a_token, depth):
        for _ in range(40):
            (tokens,) = counts(pacer, [lane(1, depth, 900)], short=True).values()
            pacer.record(0.004 + tokens * seconds_a_token)
        return tokens

    assert settled(0.0002, 0) in range(36, 41)  # 8 ms of work
    assert counts(pacer, [lane(1, 3000, 900)], short=True)[1] in range(7, 11)
    assert settled(0.001, 0) in range(7, 9)


@pytest.mark.parametrize("seconds_a_token", [0.00005, 0.0002])
def test_a_prefill_adds_under_a_half_to_the_step_of_an_urgent_decode(pacer, seconds_a_token):
    for _ in range(40):
        step = counts(pacer, [lane(1, 9, 1, urgent=True), lane(2, 0, 900)], short=True)
        pacer.record(seconds := 0.004 + sum(step.values()) * seconds_a_token)
    assert 1.25 < seconds / 0.004 < 1.5


def test_an_urgent_prompt_shares_its_step_only_with_urgent_decodes(pacer):
    lanes = [lane(1, 0, 5, urgent=True), lane(2, 9, 1, urgent=True), lane(3, 9, 1), lane(4, 0, 900)]
    assert counts(pacer, lanes, short=True) == {2: 1, 1: 5}


def test_lanes_too_deep_for_a_short_step_take_turns_beside_the_urgent_one(pacer):
    lanes = [lane(1, 9, 1, urgent=True), lane(2, 8000, 1), lane(3, 8000, 1), lane(4, 8000, 90)]
    steps = [counts(pacer, lanes, short=True) for _ in range(3)]
    assert steps == [{1: 1, 2: 1}, {1: 1, 3: 1}, {1: 1, 4: 1}]


def test_scoring_is_held_to_a_bounded_number_of_rows(pacer):
    step = pacer.compose(
        [lane(1, 0, 200, score_from=1), lane(2, 0, 200, score_from=1)], short=False
    )
    assert [span.logit_rows for _, span in step] == [EXTRA_ROWS + 1, 1]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3], []),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4, 5]),
        ([1, 2, 3, 4, 1, 2, 3, 7, 8, 1, 2, 3], [7, 8]),
        ([7, 8] * 5, [7, 8, 7, 8, 7, 8]),
    ],
    ids=["too short a match", "a match", "the latest match", "a loop, up to the limit"],
)
def test_the_drafter_goes_on_from_an_earlier_match(tokens, draft):
    stepwise = SpeculationHook()
    for end in range(len(tokens)):
        stepwise.propose(tokens[:end], 6)
    assert (
        list(stepwise.propose(tokens, 6).draft)
        == list(SpeculationHook().propose(tokens, 6).draft)
        == draft
    )


def test_drafts_back_off_under_load(pacer):
    def drafted(decoding, prefilling=0):
        lanes = [lane(n, 50, 1, hook=SpeculationHook()) for n in range(decoding)] + [
            lane(99, 0, 9)
        ] * prefilling
        return counts(pacer, lanes, short=False)[0] - 1

    assert [drafted(1), drafted(3), drafted(8), drafted(1, prefilling=1)] == [11, 3, 0, 0]
