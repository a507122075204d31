"""Ollama's routes that manage and describe models, and who may use them."""

import json
import os
from datetime import UTC, datetime

import ollama
import pytest
from safetensors.numpy import load_file

import laneway
from laneway_daemon.doors.http.ollama.keep_alive import read_keep_alive
from tests.support import embedders
from tests.support.daemons import ANY_PORT, until
from tests.support.tiny import TEMPLATE
from tests.support.user import REPOSITORY

HELLO = [{"role": "user", "content": "hello"}]
SHORT = {"num_predict": 1}
MANAGING = [
    ("POST", "/api/pull", {"model": "other/model"}),
    ("POST", "/api/copy", {"source": REPOSITORY, "destination": "copy"}),
    ("DELETE", "/api/delete", {"model": REPOSITORY}),
]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *((None, None), ("", None), (0, 0), ("0", 0), ("0s", 0), (2.5, 2.5), ("300", 300)),
        *(("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("500ms", 0.5)),
        *((-1, -1), ("-1", -1), ("-5m", -1), (1e30, -1), (10**400, -1)),
    ],
)
def test_keep_alive_is_read_as_ollama_reads_it(value, seconds):
    assert read_keep_alive(value) == seconds


@pytest.mark.parametrize("value", ["soon", "5 m", "5d", "-", "m", True, [5], "1" * 500])
def test_any_other_keep_alive_is_refused(value):
    with pytest.raises(laneway.InvalidRequest, match="keep_alive: "):
        read_keep_alive(value)


def test_ollamas_client_pulls_copies_and_deletes_and_is_told_the_truth(user, tiny_model):
    daemon = user.serve(library=True, http=ANY_PORT, allow_manage=True)
    api = ollama.Client(daemon.url)
    lines = list(api.pull(f"hf.co/{REPOSITORY}:latest", stream=True))
    assert (lines[0].status, lines[-1].status) == ("pulling manifest", "success")
    ends = [line.total for line in lines if line.total and line.completed == line.total]
    assert set(ends) >= {len(user.files["model.safetensors"])}
    api.copy(REPOSITORY, "small")
    first, copy = api.list().models
    assert (first.model, copy.model, api.ps().models) == (f"hf.co/{REPOSITORY}", "small", [])
    assert (first.size, first.digest) == (user.packed()[0].stat().st_size, copy.digest)
    shown = api.show("small:latest")
    tensors = load_file(tiny_model / "model.safetensors").values()
    assert shown.modelinfo["general.parameter_count"] == sum(tensor.size for tensor in tensors)
    assert shown.modelinfo["llama.context_length"] == 4096
    assert shown.template == TEMPLATE + "{# tools #}"
    assert (copy.details.family, copy.details.quantization_level) == ("llama", "Q8")
    assert shown.capabilities == ["completion", "tools"]

    user.files["chat_template.jinja"] = f"{TEMPLATE}<think>".encode()
    api.pull("small")
    assert "thinking" in api.show("small").capabilities
    assert api.list().models[1].digest != copy.digest
    for name in ("small", REPOSITORY):
        api.delete(name)
    assert (api.list().models, user.stored()) == ([], {})
    with pytest.raises(ollama.ResponseError) as caught:
        api.delete("small")
    assert caught.value.status_code == 404


@pytest.mark.long
def test_keep_alive_decides_how_long_a_model_stays(user, tiny_model):
    def seconds_left():
        now = datetime.now(UTC)
        return {it.model: (it.expires_at - now).total_seconds() for it in api.ps().models}

    chat, embedder = str(tiny_model), str(embedders.FOLDER / "bert-cls")
    api = ollama.Client(user.serve(model=[chat, embedder], http=ANY_PORT).url)
    for keep_alive, limit_s in ((None, 300), ("2h", 7200), (None, 7200)):
        api.chat(chat, HELLO, options=SHORT, keep_alive=keep_alive)
        assert limit_s - 90 < seconds_left()[chat] <= limit_s
    assert api.generate(chat, keep_alive=-1).done_reason == "load"
    assert seconds_left()[chat] > 1e9
    with pytest.raises(ollama.ResponseError, match="this daemon serves"):
        api.generate("misspelt", keep_alive=0)
    assert (api.generate(chat, keep_alive=0).done_reason, seconds_left()) == ("unload", {})
    assert api.chat(chat, HELLO, options=SHORT, keep_alive=0).done
    assert (len(api.embed(embedder, "a", keep_alive="0s").embeddings), seconds_left()) == (1, {})
    api.chat(chat, HELLO, options=SHORT, keep_alive="50ms")
    until(lambda: not seconds_left())


@pytest.mark.long
@pytest.mark.parametrize(
    ("allowed", "key", "status"),
    [(False, None, 403), (False, "boss", 403), (True, "plain", 403), (True, "boss", 200)],
)
def test_over_http_managing_takes_the_flag_and_an_admins_key(user, allowed, key, status):
    (keys := user.folder / "keys").write_text("plain\nboss normal Admin\n")
    user.run("pull", REPOSITORY)
    flags = ({"allow_manage": True} if allowed else {}) | ({"api_key_file": keys} if key else {})
    daemon, before = user.serve(library=True, http=ANY_PORT, **flags), user.stored()
    user.downloaded.clear()
    for method, route, body in MANAGING:
        assert daemon.http(route, body, method=method, x_api_key=key or "")[0] == status
    if status == 403:
        served = daemon.http("/api/pull", {"name": f"{REPOSITORY}:latest"}, x_api_key=key or "")
        assert served[2] == {"status": "success"}
        assert (user.downloaded, user.stored(), list(user.models())) == ([], before, [REPOSITORY])
    else:
        assert list(user.models()) == ["other/model", "copy"]


@pytest.mark.long
def test_over_http_only_the_hub_is_pulled_from(user, tiny_model, tiny_gguf, monkeypatch):
    monkeypatch.chdir(tiny_model.parent.parent)
    daemon = user.serve(library=True, http=ANY_PORT, allow_manage=True)
    for name in (
        str(tiny_model),
        str(tiny_gguf),
        "./a",
        "~/a",
        "a/../b",
        "ollama:a",
        "llama3:8b",
        7,
    ):
        assert daemon.http("/api/pull", {"model": name})[0] == 400
    assert daemon.http("/api/copy", {"source": str(tiny_model), "destination": "a"})[0] == 404
    relative = f"{tiny_model.parent.name}/{tiny_model.name}"
    assert daemon.http("/api/pull", {"model": relative, "stream": False})[2] == {
        "status": "success"
    }
    assert user.models()[relative]["source"] == f"hf.co/{relative}"
    user.faults.refusal = (404, "RepoNotFound")
    last = daemon.http("/api/pull", {"model": "no/such"})[2].splitlines()[-1]
    assert "no such repository" in json.loads(last)["error"]


@pytest.mark.long
def test_over_the_socket_no_other_user_and_no_proxys_tenant_may_manage(user):
    user.run("pull", REPOSITORY)
    daemon, before = user.serve(library=True, socket_mode="666"), user.stored()
    clients = [(daemon.raw(greet=False), {"tenant": "someone"})]
    if os.geteuid() == 0:
        daemon.folder.chmod(0o755)
        os.seteuid(65534)
        try:
            clients.append((daemon.raw(greet=False), {}))
        finally:
            os.seteuid(0)
    named = {"model": REPOSITORY}
    requests = {"pull_model": {"source": "other/model"}, "copy_model": named | {"target": "b"}}
    requests |= {"stop_model": named, "remove_model": named, "prune": {}, "reload": {}}
    for client, hello in clients:
        with client:
            client.send(type="hello", protocol=1, **hello)
            assert client.read()["may_manage"] is False
            for kind, fields in requests.items():
                client.send(type=kind, id=1, **fields)
                assert client.read()["code"] == "forbidden"
            client.send(type="list_models", id=1)
            assert [model["name"] for model in client.read()["models"]] == [REPOSITORY]
    assert user.stored() == before
