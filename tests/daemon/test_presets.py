"""A model's preset fills in what a request leaves out, here for models in an Ollama store."""

import pytest

from laneway_abi.preset import Preset
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import Message
from laneway_daemon.models import resolve_models
from laneway_daemon.serving.presets import fill_chat, fill_options
from laneway_daemon.settings import Settings
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from tests.support import tiny
from tests.support.daemons import ANY_PORT, Daemons
from tests.support.ollama_store import OllamaStore

HELLO = [{"role": "user", "content": "hello"}]
SYSTEM = [{"role": "system", "content": "be bold"}]
OPENING = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
SAMPLING = {"temperature": 0.5, "top_k": 5, "seed": 3, "frequency_penalty": 0.5}
PLAIN, TUNED, STOPPING = "ollama:plain", "ollama:tuned:v1", "ollama:stopping:latest"


def test_a_requests_own_options_beat_the_presets_even_when_they_are_zero():
    preset = Preset(stop=("x",), seed=1, max_tokens=5, presence_penalty=1)
    filled = Options(stop=["x"], seed=1, max_tokens=5, presence_penalty=1)
    own = Options(stop="y", seed=0, max_tokens=0, presence_penalty=0)
    assert (fill_options(Options(), preset), fill_options(own, preset)) == (filled, own)
    chained = fill_options(Options(samplers=[], ignore_eos=True), preset)
    assert (chained.presence_penalty, chained.stop) == (None, [])


@pytest.mark.parametrize("role", ["system", "developer"])
def test_the_presets_system_prompt_opens_only_a_chat_that_has_none(role):
    example, question, own = Message("user", "a"), Message("user", "b"), Message(role, "")
    preset = Preset(system="usual", messages=(example,))
    assert fill_chat([question], preset) == [Message("system", "usual"), example, question]
    assert fill_chat([own, question], preset) == [own, example, question]
    assert fill_chat([question], Preset()) == [question]


def test_a_presets_template_replaces_the_models_own_and_its_reasoning_tags(tmp_path):
    contents = {path.name: path.read_bytes() for path in tiny.write_text_files(tmp_path).iterdir()}
    vocabulary = TokenizerJsonVocabulary(TextFiles(tmp_path, contents))
    codec = Codec(vocabulary, "{{ messages[0].content }}<think>")
    assert codec.encode_chat([Message("user", "a")])[1] == "a<think>"
    assert codec.info().reasoning_tags == ("<think>", "</think>")


def test_http_finds_an_ollama_model_by_the_name_that_ollama_gives_it():
    names = ("ollama:a", "ollama:b:latest", "ollama:b:1b", "a")
    models = resolve_models(Settings(model=names), {})
    asked = {"ollama:a:latest": 0, "ollama:b": 1, "b": 1, "b:latest": 1, "b:1b": 2, "a:latest": 3}
    assert {n: names.index(models.find(n, loosely=True).name) for n in asked} == asked


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("native", marks=pytest.mark.long),
        pytest.param("llama.cpp", marks=pytest.mark.gguf),
    ],
)
def daemon(request, tiny_gguf, cache_dir, tmp_path_factory):
    """This serves three Ollama models that share one GGUF."""
    store = OllamaStore(tmp_path_factory.mktemp("ollama"))
    store.add("plain", tiny_gguf)
    parameters = SAMPLING | {"num_predict": 12, "num_ctx": 512, "mirostat": 2}
    store.add("tuned:v1", tiny_gguf, system="be bold", messages=OPENING, params=parameters)
    store.add("stopping", tiny_gguf, params={"stop": list("abcdehlo")})
    before = store.snapshot()
    with Daemons([PLAIN, TUNED, STOPPING], cache_dir, engine=request.param) as daemons:
        daemon = daemons.prepare(http=ANY_PORT, lanes=1, threads=1, share_prefixes="off")
        yield daemon.launch(environment={"OLLAMA_MODELS": store.root}).wait_ready()
    assert store.snapshot() == before


def test_a_preset_gives_the_reply_of_a_request_that_spells_it_out_at_every_door(daemon):
    with daemon.connect() as client:
        chat = [*SYSTEM, *OPENING, *HELLO]
        options = SAMPLING | {"max_tokens": 12, "penalty_window": 64}  # Ollama's usual window
        spelt_out = client.chat(chat, model=PLAIN, **options).result()
        assert client.chat(HELLO, model=TUNED).result().tokens == spelt_out.tokens
        talk = client.conversation("talk")
        assert talk.send("hello", model=TUNED).result().tokens == spelt_out.tokens
        assert [message["role"] for message in talk.history()] == ["user", "assistant"]

    def post(path, **body):
        return daemon.http(path, {"model": TUNED, "stream": False} | body)[2]

    texts = [
        post("/v1/chat/completions", messages=HELLO)["choices"][0]["message"]["content"],
        post("/v1/responses", input="hello")["output"][0]["content"][0]["text"],
        post("/v1/messages", messages=HELLO, max_tokens=12)["content"][0]["text"],
        post("/api/chat", messages=HELLO, model="tuned:v1")["message"]["content"],
        post("/api/generate", prompt="hello")["response"],
    ]
    assert (texts, len(spelt_out.tokens)) == ([spelt_out.text] * 5, 12)
    counted = daemon.http("/v1/messages/count_tokens", {"model": TUNED, "messages": HELLO})[2]
    assert counted["input_tokens"] == spelt_out.usage.prompt_tokens


def test_a_presets_stop_strings_end_a_turn_unless_the_request_has_its_own(daemon):
    only_a = {"max_tokens": 3, "logit_bias": {tiny.FIRST_BYTE + ord("a"): 100}}
    with daemon.connect() as client:
        usual = client.chat(HELLO, model=STOPPING, **only_a).result()
        own = client.chat(HELLO, model=STOPPING, stop="z", **only_a).result()
    assert (usual.text, usual.finish_reason, own.text) == ("", "stop_string", "aaa")
    message = daemon.http("/v1/messages", {"model": STOPPING, "messages": HELLO} | only_a)[2]
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_a_preset_sets_the_context_and_the_fingerprint_and_logs_what_is_not_applied(daemon):
    with daemon.connect() as client:
        for name in (PLAIN, TUNED, STOPPING):
            client.tokenize("", model=name)
        models = client.status().models
    assert [model.context for model in models] == [4096, 512, 4096]
    assert len({model.fingerprint for model in models}) == 3
    assert f"{TUNED}: the parameter 'mirostat' is not supported" in daemon.log


def test_names_with_colons_are_listed_and_shown(daemon):
    listed = [model["name"] for model in daemon.http("/api/tags")[2]["models"]]
    assert listed == [PLAIN, TUNED, STOPPING]
    for name in listed:
        assert daemon.http(f"/v1/models/{name}")[2]["id"] == name
        shown = daemon.http("/api/show", {"model": name})[2]
        assert (shown["model_info"]["general.basename"], shown["details"]["format"]) == (
            name,
            "gguf",
        )
