"""One record describes each model, from the settings to its worker."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from laneway_abi.errors import ModelNotFound
from laneway_abi.model_spec import ModelSpec, SamplingDefaults
from laneway_abi.protocol.answers import Failed, Tokens, is_last
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import Generate, Tokenize
from laneway_daemon.backend import Caller
from laneway_daemon.models import resolve_models
from laneway_daemon.served import ServedModels
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import ModelSettings, Settings
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.process import WorkerProcess


@asynccontextmanager
async def serving(folder, **models):
    settings = Settings(models=models, state_dir=str(folder), cache_dir=str(folder), lanes=1)
    service = Service(ServedModels(settings))
    try:
        yield service
    finally:
        await service.stop()


async def ask(service, request):
    answers = asyncio.Queue()
    service.submit(request, Caller("uid:0", 0), answers.put_nowait)
    while not is_last(answer := await answers.get()):
        pass
    return answer


def test_two_models_of_one_source_each_run_with_their_own_settings(tiny_model, tmp_path):
    models = {
        "exact": ModelSettings(str(tiny_model), weights="bf16", kv="f32", temperature=0),
        "small": ModelSettings(str(tiny_model), weights="q4", kv="q8", context=64, kv_tokens=128),
    }

    async def main():
        async with serving(tmp_path, **models) as service:
            for name, different_replies in (("exact", 1), ("small", 3)):
                options = (Options(name, 20, seed=seed, buffer_tokens=99) for seed in range(3))
                replies = [await ask(service, Generate(0, "he", options=o)) for o in options]
                assert len({tuple(reply.last.tokens) for reply in replies}) == different_replies
            return await service.status()

    status = asyncio.run(main())
    assert [(m.name, m.weights, m.kv, m.context) for m in status.models] == [
        ("exact", "bf16", "f32", 4096),
        ("small", "q4", "q8", 64),
    ]
    assert [worker.kv_tokens for worker in status.workers] == [4096, 128]


def test_an_operators_temperature_beats_a_checkpoint_that_asks_for_greedy_replies():
    checkpoint = SamplingDefaults(do_sample=False, top_k=20)
    assert SamplingDefaults().over(checkpoint) == checkpoint
    assert SamplingDefaults(temperature=0.3).over(checkpoint) == SamplingDefaults(None, 0.3, 20)


def models_of(*names, library=(), **settings):
    pulled = {name: ModelSettings(f"/pulled/{name}") for name in library}
    return resolve_models(Settings(model=names, library=bool(pulled) or None, **settings), pulled)


def test_only_http_finds_an_only_model_by_any_name():
    only, two = models_of("a"), models_of("a", "b")
    assert only.find(None).name == only.find("gpt-4o", loosely=True).name == "a"
    for models, name in ((only, "gpt-4o"), (two, "gpt-4o"), (two, None)):
        with pytest.raises(ModelNotFound):
            models.find(name)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("b", "b"),
        ("b:latest", "b:latest"),
        ("Org/Small", "Org/Small"),
        ("hf.co/org/small:latest", "Org/Small"),
        ("SMALL", "Org/Small"),
        ("other/small", None),
        ("twin", None),
        ("one/twin", "one/twin"),
        ("gpt-4o-mini", "table"),
        ("/pulled/mine", None),
        ("Mine", "mine"),
    ],
)
def test_a_name_finds_the_one_model_that_it_spells_most_closely(asked, found):
    table = {"table": ModelSettings("x", aliases=("gpt-4o-mini",))}
    names = ("b", "b:latest", "Org/Small", "one/twin", "two/twin")
    model = models_of(*names, library=["mine"], models=table).get(asked)
    assert (model and model.name) == found


@pytest.mark.parametrize(
    ("settings", "asked", "kind", "chosen"),
    [
        ({}, None, "chat", None),
        ({}, "unknown", "embedding", "e"),
        ({"default_model": "b"}, None, "chat", "b"),
        ({"default_model": "b"}, "unknown", "chat", "b"),
        ({"default_model": "b"}, "a", "chat", "a"),
        ({"default_model": "b"}, "unknown", "embedding", "e"),
        ({"default_model": "b"}, None, "rerank", None),
        ({"library": ["c"]}, None, "chat", "a"),
        ({"library": ["c"]}, "unknown", "chat", None),
    ],
)
def test_a_request_without_a_served_name_goes_to_the_default_of_its_kind(
    settings, asked, kind, chosen
):
    async def kinds(wait):
        return {"e": "embedding", "a": "chat", "b": "chat", "c": "chat"}

    choice = models_of("e", "a", "b", **settings).choose(asked, kind, kinds, loosely=True)
    if chosen:
        assert asyncio.run(choice).name == chosen
    else:
        with pytest.raises(ModelNotFound):
            asyncio.run(choice)


def test_a_table_lays_its_settings_over_the_model_in_the_library_that_it_names():
    pulled = {"small": ModelSettings("hf.co/a/b", weights="q4", aliases=("b",))}
    table = ModelSettings("small", context=64)
    terse, small = resolve_models(Settings(models={"terse": table}, kv="q8"), pulled)
    assert terse.spec == ModelSpec("terse", "hf.co/a/b", weights="q4", kv="q8", context=64)
    assert (terse.names, small.names, small.spec.context) == (("terse",), ("small", "b"), None)


def test_without_the_library_a_hub_id_keeps_the_daemons_settings_and_a_short_name_its_own():
    pulled = dict.fromkeys(("a/b", "small"), ModelSettings("hf.co/a/b", weights="q4"))
    models = resolve_models(Settings(model=("a/b", "small")), pulled)
    assert [model.spec.weights for model in models] == ["q8", "q4"]


@pytest.mark.parametrize(("part", "method"), [(TextService, "start"), (WorkerProcess, "load")])
def test_an_unexpected_exception_fails_a_load_and_the_next_request_tries_again(
    tiny_model, tmp_path, monkeypatch, part, method
):
    async def broken(*_):
        raise KeyError("a fault of the daemon's own")

    async def main():
        async with serving(tmp_path, tiny=ModelSettings(str(tiny_model))) as service:
            with monkeypatch.context() as patch:
                patch.setattr(part, method, broken)
                failed = await ask(service, Tokenize(0, ""))
            assert isinstance(failed, Failed)
            assert "cannot load tiny: the daemon met an internal error" in failed.message
            assert (await service.status()).models[0].state == "failed"
            assert await ask(service, Tokenize(0, "")) == Tokens(0, [1])

    asyncio.run(main())
