"""The example controllers, on the real model."""

import asyncio
import subprocess

import pytest

import laneway
from tests.support.daemons import LANEWAY, REAL_MODEL, clean_environment
from tests.support.guests import BUILT, built

pytestmark = pytest.mark.controllers

CAPITAL = "What is the capital of France?"


def ask(client, question, guest=None, **options):
    controller = guest and client.upload_controller(built(guest))
    return client.chat([{"role": "user", "content": question}], controller=controller, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.9, "max_tokens": 40},
        {"temperature": 1.2, "presence_penalty": 1, "top_k": 40, "max_tokens": 30, "branch": 2},
        {"temperature": 0, "stop": "ce is"},
        {"temperature": 0, "stop_tokens": [314]},
        {"temperature": 0, "max_tokens": 8},
        {"temperature": 0, "max_tokens": 7},
        {"max_tokens": 0},
    ],
)
def test_allowing_every_token_changes_nothing(client, options):
    plain, controlled = (
        ask(client, CAPITAL, guest, seed=3, **options).result() for guest in (None, "everything")
    )
    assert (controlled.text, controlled.tokens) == (plain.text, plain.tokens)
    assert controlled.finish_reason == plain.finish_reason
    assert controlled.usage.generated_tokens == plain.usage.generated_tokens
    assert controlled.usage.prompt_tokens == plain.usage.prompt_tokens


def test_choose_gives_exactly_one_of_its_answers(client):
    answers = ["Lyon is.", "The capital is Rome", "The capital of France is Paris", "The", "巴黎"]
    options = {"guest": "choose", "controller_arg": "|".join(answers)}
    assert ask(client, CAPITAL, temperature=0, **options).result().text == answers[2]
    streams = [ask(client, CAPITAL, temperature=20, seed=seed, **options) for seed in range(12)]
    chosen = {stream.result().text for stream in streams}
    assert len(chosen) > 2
    assert chosen <= set(answers)


def test_form_forces_its_labels_and_takes_a_banned_phrase_back(client):
    question = "Give the country, capital and largest city of France, and what it is known for."
    assert "Paris" in ask(client, question, "form", temperature=0).result().text
    stream = ask(client, question, "form", controller_arg="paris", temperature=0)
    text, tokens, seen = "", [], ""
    for delta in stream:
        text = text[: len(text) - delta.erased] + delta.text
        tokens = tokens[: len(tokens) - delta.backtrack] + delta.tokens
        seen += delta.text
    result = stream.result()
    assert "Paris" in seen
    assert "paris" not in text.lower()
    assert (text, tokens) == (result.text, result.tokens)
    assert client.detokenize(tokens) == text
    labels = [line.partition(":")[0] for line in text.split("\n")]
    assert labels == ["Country", "Capital", "Largest city", "Known for"]
    assert 'took back " Paris"' in result.branches[0].log


def test_pick_keeps_the_shortest_of_three_branches(client):
    winners = set()
    for seed in range(5):
        result = ask(client, "Describe the sea.", "pick", seed=seed).result()
        posted = [result.storage[name].decode() for name in ("first", "second", "third")]
        assert len(set(posted)) > 1
        assert result.text == posted[result.branch] == min(posted, key=lambda s: len(s.encode()))
        assert [branch.parent for branch in result.branches] == [None, 0, 0]
        assert [b.number for b in result.branches if b.text or b.tokens] == [result.branch]
        winners.add(result.branch)
    assert len(winners) > 1


def test_pick_does_not_wait_for_a_branch_that_ran_out_of_tokens(client):
    posted = [
        ask(client, "Describe the sea.", "pick", seed=0, max_tokens=cap).result().storage.keys()
        for cap in range(4, 44, 4)
    ]
    assert any(0 < len(names & {"first", "second", "third"}) < 3 for names in posted)


def test_the_async_client_uploads_and_follows_branches(real_daemon, client):
    async def main():
        async with laneway.connect_async(real_daemon.socket) as other:
            pick = await other.upload_controller(built("pick"))
            return [delta async for delta in other.generate("The sea", controller=pick, seed=1)]

    pick = client.upload_controller(built("pick"))
    assert asyncio.run(main()) == list(client.generate("The sea", controller=pick, seed=1))


def test_the_command_runs_a_controller_on_a_private_daemon(tmp_path, cache_dir):
    flags = [f"--controller={BUILT}/choose.wasm", "--controller-arg=Red|Blue", "--socket=none"]
    run = subprocess.run(
        [LANEWAY, "run", f"--model={REAL_MODEL}", *flags, "Name a colour."],
        capture_output=True,
        text=True,
        env=clean_environment(LANEWAY_STATE_DIR=tmp_path, LANEWAY_CACHE_DIR=cache_dir),
    )
    assert run.stdout in ("Red\n", "Blue\n"), run.stderr
