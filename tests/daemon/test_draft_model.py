"""A daemon's draft model changes no reply, whatever is wrong with it."""

import shutil
import subprocess

import pytest

from laneway_daemon.models import resolve_models
from laneway_daemon.settings import ModelSettings, Settings
from tests.support import embedders, tiny
from tests.support.daemons import LANEWAY, clean_environment

SAMPLED = {"seed": 3, "temperature": 1.0, "max_tokens": 200, "ignore_eos": True}
REQUESTS = [
    ("hello", SAMPLED),
    ([5, 6, 7] * 400, SAMPLED | {"repetition_penalty": 1.3, "logit_bias": {9: 2}}),
    ("a", SAMPLED | {"ignore_eos": False, "regex": "([a-e]{3} hello )+x{90}"}),
]


def replies(daemon):
    with daemon.connect() as client:
        return [client.generate(prompt, **options).result().tokens for prompt, options in REQUESTS]


def test_replies_are_the_same_with_drafts_and_after_a_kill(daemons, tiny_model, tmp_path):
    wanted = replies(daemons.start(model=tiny_model, speculate="off"))
    twin = shutil.copytree(tiny_model, tmp_path / "twin")
    daemon = daemons.start(model=tiny_model, draft_model=twin)
    with daemon.connect() as client:
        tokens = client.generate("hello", **SAMPLED).result().tokens
        daemon.signal_worker()
    assert (tokens, replies(daemon)) == (wanted[0], wanted)
    assert daemon.log.count("the draft model guesses a token in") == 2
    assert daemon.status().confined


@pytest.mark.long
def test_a_draft_model_that_cannot_be_used_costs_one_line(daemons, tiny_model, tmp_path):
    wanted = replies(daemons.start(model=tiny_model))
    for draft, cause in {
        tmp_path / "missing": "missing",
        tiny.write_checkpoint(tmp_path / "wide", vocab_size=4096): "it has 4,096 tokens",
        embedders.copy("bert-cls", tmp_path / "embedder"): "no chat model",
    }.items():
        daemon = daemons.start(model=tiny_model, draft_model=draft)
        assert replies(daemon) == wanted
        (line,) = (line for line in daemon.log.splitlines() if "is not used" in line)
        assert cause in line.partition("is not used")[2]


def test_a_draft_may_be_in_the_library_and_a_model_may_have_its_own_or_none():
    library = {"small": ModelSettings("hf.co/a/small"), "large": ModelSettings("hf.co/a/large")}
    tables = {"b/own": ModelSettings(draft_model="b/tiny"), "b/none": ModelSettings(draft_model="")}
    settings = Settings(models=tables, draft_model="small")
    assert {it.name: it.spec.draft_source for it in resolve_models(settings, library)} == {
        "b/own": "hf.co/b/tiny",
        "b/none": None,
        "small": None,
        "large": "hf.co/a/small",
    }


@pytest.mark.long
def test_the_library_keeps_a_model_that_drafts(daemons, tiny_model, tmp_path):
    daemon = daemons.start(model=tiny_model, library=True, draft_model="small", on_demand=True)
    small = tiny.write_checkpoint(tmp_path / "small")
    for arguments in (["pull", small, "--as", "small"], ["rm", "small"]):
        command = [LANEWAY, *arguments, "--socket", daemon.socket]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
        assert bool(done.returncode) == ("rm" in arguments), done.stderr
    assert "is a draft model" in done.stderr
    assert replies(daemon)
    assert "the draft model guesses" in daemon.log
