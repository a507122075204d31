"""Replies from the real model, through the client, the socket, the rings and a worker."""

import math
import re

import numpy as np
import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import ENDLESS, until
from tests.support.oracle import log_softmax

STORY = "Once upon a time"
SAMPLED = {"max_tokens": 24, "temperature": 1.0, "ignore_eos": True}


def test_a_greedy_chat_is_the_reply_of_transformers(daemons, reference):
    client = daemons.enter_context(daemons.start(weights="bf16").connect())
    chat = reference["chats"][0]
    stream = client.chat(chat["messages"], temperature=0)
    deltas, result = list(stream), stream.result()
    assert (result.text, result.finish_reason) == ("The capital of France is Paris.", "eos")
    assert result.tokens == reference["greedy_reply"][:-1]  # without the end-of-turn token
    assert (
        "".join(delta.text for delta in deltas) == result.text == client.detokenize(result.tokens)
    )
    assert (result.usage.prompt_tokens, result.usage.generated_tokens) == (len(chat["prompt"]), 7)
    assert result.usage.prompt_characters == len(client.detokenize(chat["prompt"]))
    assert min(result.usage.queue_ms, result.usage.prefill_ms, result.usage.decode_ms) > 0
    assert result.resources.after.cpu_ms > result.resources.before.cpu_ms > 0
    assert result.resources.after.memory_bytes > 100e6  # the weights


def test_equal_seeds_agree_and_the_others_differ(client):
    streams = [client.generate(STORY, seed=seed, **SAMPLED) for seed in (0, 0, 1, None)]
    a, b, c, drawn = (stream.result() for stream in streams)
    assert a.tokens == b.tokens
    assert len({a.text, c.text, drawn.text}) == 3
    assert (a.seed, a.finish_reason, len(a.tokens)) == (0, "length", 24)
    assert (
        client.generate(client.tokenize(STORY), seed=drawn.seed, **SAMPLED).result().text
        == drawn.text
    )


def test_the_shorthand_options_are_one_order_of_the_chain(client):
    chain = [{"type": "temperature", "t": 3}, {"type": "top_p", "p": 0.6}]

    def text(**options):
        return client.generate(STORY, seed=3, max_tokens=12, **options).result().text

    assert text(temperature=3, top_p=0.6) == text(samplers=chain) != text(samplers=chain[::-1])


def test_stop_strings_and_tokens_end_a_reply_and_are_left_out(client):
    whole = client.generate(STORY, seed=2, **SAMPLED).result()
    stop = whole.text[20:31]
    stream = client.generate(STORY, seed=2, stop=["never there", stop], **SAMPLED)
    assert "".join(delta.text for delta in stream) == whole.text[:20]
    assert stream.result().finish_reason == "stop_string"
    assert stop not in client.detokenize(stream.result().tokens[:-1])  # none ran past it

    unfinished = client.generate(STORY, seed=2, stop=whole.text[-5:] + "!?", **SAMPLED).result()
    assert (unfinished.text, unfinished.finish_reason) == (whole.text, "length")

    cut = client.generate(STORY, seed=2, stop_tokens=[whole.tokens[5]], **SAMPLED).result()
    assert (cut.tokens, cut.finish_reason) == (
        whole.tokens[: whole.tokens.index(whole.tokens[5])],
        "stop_token",
    )


def test_ignore_eos_runs_past_the_end_of_turn_and_prints_none(client):
    result = client.generate(STORY, max_tokens=3, logit_bias={2: 100}, ignore_eos=True).result()
    assert (result.tokens, result.text, result.finish_reason) == ([2, 2, 2], "", "length")


def test_a_stop_string_may_spell_control_tokens_even_across_a_resume(real_daemon, client):
    options = {"max_tokens": 9, "logit_bias": {2: 100}, "ignore_eos": True}
    result = client.generate(STORY, stop=["<|im_end|>" * 3, "end", "|"], **options).result()
    assert (result.tokens, result.text, result.finish_reason) == ([2, 2, 2], "", "stop_string")

    ask = {"type": "generate", "prompt": STORY, "options": options | {"stop": "<|im_end|>" * 3}}
    with real_daemon.raw() as raw:
        raw.send(id=1, **ask)
        ticket = raw.read_until("finished")[0]["ticket"]
        raw.send(id=2, **ask, resume={"ticket": ticket, "reply": [2, 2], "characters": 0})
        finished = raw.read_until("finished")[-1]
    assert (finished["last"]["tokens"], finished["stop_string"]) == ([2], "<|im_end|>" * 3)


def test_buffer_tokens_gathers_deltas(client):
    stream = client.generate(STORY, buffer_tokens=10, **SAMPLED)
    assert [len(delta.tokens) for delta in stream] == [10, 10, 4]


def test_zero_max_tokens_generates_nothing(client):
    result = client.generate(STORY, max_tokens=0).result()
    assert (result.text, result.finish_reason, result.usage.prompt_tokens) == ("", "length", 4)


def logits_of(stream):
    return np.concatenate([delta.logits for delta in stream])


def test_logits_are_equal_bit_for_bit_alone_among_seven_others_and_in_any_chunks(
    client, daemons, reference
):
    prompt, options = reference["tokens"][:70], {"seed": 1, "logits": True, **SAMPLED}
    with daemons.start(threads=1, prefill_chunk=9).connect() as fresh:
        alone = logits_of(fresh.generate(prompt, **options))
    others = [
        client.generate(reference["tokens"][100 * n :][: 5 * n], **ENDLESS) for n in range(1, 8)
    ]
    among = logits_of(client.generate(prompt, buffer_tokens=100, **options))
    assert len(client.status().lanes) == len(others)
    assert (among.shape, among.dtype) == ((24, 49152), np.float32)
    assert among.tobytes() == alone.tobytes()


def test_log_probabilities_agree_with_the_logits_and_with_score(client):
    prompt = client.tokenize(STORY)
    stream = client.generate(prompt, top_k=1, logits=True, logprobs=3, max_tokens=12)
    rows, result = log_softmax(logits_of(stream)), stream.result()
    for row, token, entry in zip(rows, result.tokens, result.logprobs, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-5))
        assert list(entry.top) == np.argsort(-row)[:3].tolist()
    scores = client.score(prompt + result.tokens)  # all cached, and now reached by prefill
    assert len(scores) == len(prompt) + 11
    assert scores[len(prompt) - 1 :] == [entry.logprob for entry in result.logprobs]


def test_score_follows_transformers(client, reference):
    scores = client.score(client.detokenize(reference["tokens"][:200]))
    assert np.abs(np.subtract(scores, reference["logprobs"][:199])).mean() < 0.1
    assert client.score([5]) == []


def test_a_full_logits_ring_pauses_that_lane_alone(client):
    unread = client.generate(STORY, logits=True, seed=4, **SAMPLED)
    other = client.generate(STORY, seed=4, **SAMPLED).result()
    assert [(lane.state, lane.generated_tokens) for lane in client.status().lanes] == [
        ("paused", 8)
    ]
    assert unread.result().tokens == other.tokens


def test_logits_rings_share_a_budget(client):
    streams = [client.generate([5], logits=True, **ENDLESS) for _ in range(21)]
    with pytest.raises(laneway.Overloaded, match="21 streams already receive logits"):
        client.generate([5], logits=True).result()
    streams[0].cancel()
    streams[0].result()
    assert client.generate([5], logits=True, max_tokens=1, ignore_eos=True).result().tokens


def test_a_cancelled_stream_keeps_what_it_had_and_frees_its_lane(client):
    with client.generate(STORY, **ENDLESS) as stream:
        first = next(stream)
    result = stream.result()
    assert (result.finish_reason, result.tokens[:1]) == ("cancelled", first.tokens)
    assert client.status().lanes == []


def test_tokenizing_a_long_prompt_does_not_stall_other_streams(real_daemon):
    with real_daemon.raw() as raw:
        raw.send(type="generate", id=1, prompt=STORY, options=ENDLESS)
        raw.read_until("chunk")
        raw.send(
            type="chat", id=2, messages=[{"role": "user", "content": "<|im_end|>7 é " * 250_000}]
        )
        raw.send(type="tokenize", id=3, text="A short one passes it.")
        raw.read_until("tokens")
        kinds = []
        while (answer := raw.read())["id"] == 1:
            kinds.append(answer["type"])
    assert kinds.count("chunk") >= 3
    assert answer["code"] == "context_exceeded"


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ([1, 49152], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([], {}, "prompt"),
        ("", {}, "prompt"),
        ("a\ud800", {}, "prompt"),
        (b"bytes", {}, "prompt"),
        ("a", {"seed": 2**200}, "seed"),
        ("a", {"seed": 2**63}, "seed"),
        ("a", {"top_k": 2.5}, "top_k"),
        ("a", {"temperature": math.nan}, "temperature"),
        ("a", {"temperature": math.inf}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"logit_bias": {49152: 1}}, "logit_bias"),
        ("a", {"logit_bias": {1: math.nan}}, "logit_bias"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": ["x"] * 17}, "stop"),
        ("a", {"stop_tokens": [10**6]}, "stop_tokens"),
        ("a", {"priority": "urgent"}, "priority"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"samplers": [{"type": "mirostat"}]}, "samplers"),
        ("a", {"samplers": [], "top_k": 3}, "samplers"),
        ("a" * 5_000_000, {}, "the request is 5,000,0"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_by_the_fields_name(client, prompt, options, field):
    with pytest.raises(laneway.InvalidRequest, match=f"^{field}") as caught:
        client.generate(prompt, **options).result()
    assert caught.value.code == "invalid_request"


def test_an_unknown_option_is_refused_unless_it_is_none(client):
    with pytest.raises(laneway.Unsupported, match="'mirostat' is not supported"):
        client.generate("a", mirostat=2)
    with pytest.raises(laneway.Unsupported, match="did you mean 'temperature'"):
        client.generate("a", temprature=1)
    assert (
        client.generate(np.array([5, 6]), tools=None, max_tokens=np.int64(0))
        .result()
        .usage.prompt_tokens
        == 2
    )


def test_a_small_context_clamps_the_reply_and_refuses_a_longer_prompt(daemons, tiny_model):
    with daemons.start(model=tiny_model, context=40).connect() as client:
        for length in (1, 39, 40):
            result = client.generate([5] * length, max_tokens=10**12, ignore_eos=True).result()
            assert (len(result.tokens), result.finish_reason) == (40 - length, "length")
        for prompt in ([5] * 41, "z" * 39):
            with pytest.raises(
                laneway.ContextExceeded, match="has 41 tokens, and the context holds 40"
            ):
                client.generate(prompt).result()


def test_sampling_defaults_come_from_the_model(daemons, tmp_path):
    tiny.write_json(
        tiny.write_checkpoint(tmp_path) / "generation_config.json", {"do_sample": True, "top_k": 1}
    )
    with daemons.start(model=tmp_path, kernels="portable").connect() as client:

        def replies(**options):
            return {
                client.generate("hello", seed=s, max_tokens=9, **options).result().text
                for s in range(3)
            }

        assert (len(replies()), len(replies(top_k=0))) == (1, 3)
        assert client.status().workers[0].kernels == "portable"


def test_the_load_is_one_line_in_the_daemons_log(real_daemon):
    line = r"INFO worker 0: loaded 30 layers of KV, q8 weights, 143\.3 MB read "
    line += r".* kernels.* in [\d.]+ s"
    assert len(until(lambda: re.findall(line, real_daemon.log))) == 1


def test_a_prompts_last_token_is_prefill_even_in_a_step_of_its_own(daemons, tmp_path):
    daemon = daemons.start(speculate="off", trace=tmp_path / "trace")
    with daemon.connect() as client:
        client.generate([5], max_tokens=3, ignore_eos=True).result()
    daemon.process.terminate()
    daemon.process.wait()
    steps = re.findall(r'"(prefill|decode)"', (tmp_path / "trace").read_text())
    assert steps == ["prefill", "decode", "decode"]


def test_speculation_saves_steps_and_changes_nothing(daemons, reference, tmp_path):
    prompt = reference["tokens"][:40] * 2 + reference["tokens"][:5]
    deltas, steps = [], []
    for setting in ("off", "auto"):
        daemon = daemons.start(speculate=setting, trace=tmp_path / setting)
        with daemon.connect() as client:
            deltas.append(
                list(
                    client.generate(
                        prompt, seed=1, temperature=0.8, logprobs=2, max_tokens=30, ignore_eos=True
                    )
                )
            )
        daemon.process.terminate()
        daemon.process.wait()
        steps.append((tmp_path / setting).read_text().count('"decode"'))
    assert deltas[0] == deltas[1]
    assert steps[1] < steps[0] == 29
