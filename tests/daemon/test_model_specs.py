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
from laneway_daemon.models import find_model
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import Settings
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.process import WorkerProcess


@asynccontextmanager
async def serving(folder, *specs):
    service = Service(Settings(state_dir=str(folder), cache_dir=str(folder), lanes=1), specs)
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
    greedy = SamplingDefaults(temperature=0)
    specs = (
        ModelSpec("exact", str(tiny_model), weights="bf16", kv="f32", sampling=greedy),
        ModelSpec("small", str(tiny_model), weights="q4", kv="q8", context=64, kv_tokens=128),
    )

    async def main():
        async with serving(tmp_path, *specs) as service:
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


def test_only_http_finds_a_model_by_a_name_that_is_not_exactly_its_own():
    a, b, tagged = (ModelSpec(name, name) for name in ("a", "b", "b:latest"))
    assert find_model([a], None) is find_model([a], "gpt-4o", loosely=True) is a
    assert find_model([a, b], "b:latest", loosely=True) is b
    assert find_model([b, tagged], "b:latest", loosely=True) is tagged
    for models, name in (([a], "gpt-4o"), ([a, b], "b:latest"), ([a, b], None)):
        with pytest.raises(ModelNotFound):
            find_model(models, name)


@pytest.mark.parametrize(("part", "method"), [(TextService, "start"), (WorkerProcess, "load")])
def test_an_unexpected_exception_fails_a_load_and_the_next_request_tries_again(
    tiny_model, tmp_path, monkeypatch, part, method
):
    async def broken(*_):
        raise KeyError("a fault of the daemon's own")

    async def main():
        async with serving(tmp_path, ModelSpec("tiny", str(tiny_model))) as service:
            with monkeypatch.context() as patch:
                patch.setattr(part, method, broken)
                failed = await ask(service, Tokenize(0, ""))
            assert isinstance(failed, Failed)
            assert "cannot load tiny: the daemon met an internal error" in failed.message
            assert (await service.status()).models[0].state == "failed"
            assert await ask(service, Tokenize(0, "")) == Tokens(0, [1])

    asyncio.run(main())
