"""Each model's table in the config file, and reading that file again."""

import codecs
import signal

import pytest

import laneway
from laneway_daemon.configuration import as_flags, load_settings
from laneway_daemon.served import ServedModels
from laneway_daemon.settings import SettingsError
from tests.support.daemons import ANY_PORT, until

HELLO = [{"role": "user", "content": "hello"}]
HELD = {"logits": True, "ignore_eos": True, "max_tokens": 600, "seed": 1}  # it waits for its reader


def load(folder, text, *flags):
    (folder / "laneway.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings([f"--config={folder}/laneway.toml", f"--state-dir={folder}", *flags], {})


def test_a_table_as_people_save_it(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "t.jinja").write_bytes(codecs.BOM_UTF8 + b"{{ messages[0].content }}\r\n")
    text = '[Models."Q3.5"]\r\nSource = "here"\r\nTop-K = 3\r\nKV = "Q8_0"\r\naliases = "q"\r\n'
    settings = load(tmp_path, codecs.BOM_UTF8 + f'{text}template = "t.jinja"\r\n'.encode())
    assert settings.models["Q3.5"].given() == {
        "source": str(tmp_path / "here"),
        "top_k": 3,
        "kv": "q8",
        "aliases": ("q",),
        "template": "{{ messages[0].content }}\n",
    }
    assert load_settings(as_flags(settings), {}) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\ntemprature = 1", "the model 'a' .* did you mean 'temperature'"),
        ("[models.a]\ncontext = 0", "context cannot be 0"),
        ("[models.qwen3.5]\ncontext = 9", "quote a name with a dot"),
        ('models = ["a"]', "the key is `model`"),
        ('[models.a]\ntemplate = "absent.jinja"', "absent.jinja"),
        ('[models.a]\ntemplate = "{% for m in messages %}"', "not valid Jinja"),
        ('[models.a]\ntemplate = "{{ .Prompt }}"', "not valid Jinja"),
        ('[models.a]\naliases = ["b"]\n[models.b]', "'b' is a name of both 'a' and 'b'"),
        ("kv_tokens = 64\n[models.a]\ncontext = 128", "cannot hold one context"),
        ('model = "a"\ndefault_model = "b"', "'b' is not served; these are: 'a'"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        ServedModels(load(tmp_path, text))


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ([], {"plain": None, "a": 9, "b": None}),
        (["--model=a"], {"a": 9}),
        (["--model=c", "--library"], {"c": None, "a": 9, "b": None}),
    ],
)
def test_the_flag_model_overrules_the_files_tables(tmp_path, flags, served):
    settings = load(tmp_path, 'model = "plain"\n[models.a]\ncontext = 9\n[models.b]', *flags)
    assert {it.name: it.spec.context for it in ServedModels(settings).current()} == served


def test_two_names_over_one_checkpoint_have_their_own_settings_and_one_packed_file(
    user, tiny_model
):
    user.config.write_text(f"""
        default_model = "terse"
        [models.plain]
        source = "{tiny_model}"
        context = 256
        system = "he"
        [models.terse]
        source = "{tiny_model}"
        context = 128
        system = "hello hello"
        temperature = 0
        max_tokens = 5
        aliases = ["gpt-4o-mini"]
    """)
    daemon = user.serve(config=user.config, http=ANY_PORT)
    with daemon.connect() as client:
        spelt_out = [{"role": "system", "content": "hello hello"}, *HELLO]
        wanted = client.chat(spelt_out, model="plain", temperature=0, max_tokens=5).result()
        for name in ("terse", "gpt-4o-mini", "claude-haiku", None):
            got = client.chat(HELLO, model=name).result()
            assert (got.tokens, got.usage.prompt_tokens) == (
                wanted.tokens,
                wanted.usage.prompt_tokens,
            )
        plain = client.chat(HELLO, model="plain", max_tokens=1).result()
        assert plain.usage.prompt_tokens < wanted.usage.prompt_tokens
        assert [model.context for model in client.status().models] == [256, 128]
    assert len(user.packed()) == 1
    listed = daemon.http("/v1/models")[2]["data"]
    assert [(m["id"], m["context_length"]) for m in listed] == [("plain", 256), ("terse", 128)]


@pytest.mark.long
def test_a_model_has_its_own_template_and_idle_time(user, tiny_model):
    user.config.write_text(f"""
        [models.stays]
        source = "{tiny_model}"
        unload_after = 0
        [models.goes]
        source = "{tiny_model}"
        template = "{{{{ messages[-1].content }}}}"
        unload_after = 0.05
    """)
    with user.serve(config=user.config).connect() as client:
        counts = [
            client.chat(HELLO, model=name, max_tokens=1).result().usage.prompt_tokens
            for name in ("stays", "goes")
        ]
        assert counts[0] > len(client.tokenize("hello", model="stays")) >= counts[1]
        until(lambda: [model.loaded for model in client.models()] == [True, False])
        assert client.models()[0].expires_at is None


def test_sighup_reads_models_and_keys_again_and_drops_no_stream(user, tiny_model):
    def table(name, context, more=""):
        return f'[models.{name}]\nsource = "{tiny_model}"\ncontext = {context}\n{more}\n'

    def statuses(*keys):
        return [daemon.http("/v1/models", x_api_key=key)[0] for key in keys]

    (keys := user.folder / "keys").write_text("old")
    user.config.write_text(table("changed", 1024) + table("gone", 1024) + table("same", 1024))
    daemon = user.serve(config=user.config, http=ANY_PORT, api_key_file=keys)
    with daemon.connect() as client:
        alone = client.generate("he", model="same", **HELD).result().tokens
        streams = [client.generate("he", model=name, **HELD) for name in ("changed", "gone")]
        list(map(next, streams))
        (same,) = (worker.pid for worker in client.status().workers if worker.model == "same")

        keys.write_text("new")
        user.config.write_text(table("same", 1024) + table("changed", "'wide'"))
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: "nothing was reloaded" in daemon.log)
        assert "context cannot be 'wide'" in daemon.log
        assert (statuses("old", "new"), len(client.models())) == ([200, 401], 3)

        tables = table("same", 1024, "aliases = ['twin']") + table("changed", 64) + table("new", 32)
        user.config.write_text(f"max_queue = 1\n{tables}")
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: "a change to max_queue takes a restart" in daemon.log)
        assert statuses("old", "new") == [401, 200]
        listed = [(model.name, model.context) for model in client.models()]
        assert listed == [("same", 1024), ("changed", 64), ("new", 32)]
        assert len(client.generate("he", model="changed", **HELD).result().tokens) < 64
        with pytest.raises(laneway.ModelNotFound):
            client.tokenize("", model="gone")
        assert [stream.result().tokens for stream in streams] == [alone, alone]
        assert client.tokenize("", model="twin")
        workers = client.status().workers
        assert ([worker.model for worker in workers], workers[0].pid) == (["same", "changed"], same)


@pytest.mark.long
def test_the_reload_command_says_why_it_failed_and_sent_keys_outlast_a_sighup(user, tiny_model):
    (copy := user.folder / "credential").write_text("revoked")
    (keys := user.folder / "keys").write_text("current")
    user.config.write_text(good := f'model = "{tiny_model}"\n')
    daemon = user.serve(config=user.config, http=ANY_PORT, api_key_file=copy)
    for text, cause in (('model = "./absent"', "there is no ./absent"), ("[", "cannot read")):
        user.config.write_text(text)
        assert cause in user.refused("reload", "--api-key-file", keys)
    user.config.write_text(good)
    assert daemon.http("/v1/models", x_api_key="revoked")[0] == 200
    user.run("reload", "--api-key-file", keys)
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: daemon.log.count("reloaded, with") == 2)
    assert [daemon.http("/v1/models", x_api_key=k)[0] for k in ("revoked", "current")] == [401, 200]
    copy.write_text("newest")
    user.run("reload")
    assert [daemon.http("/v1/models", x_api_key=k)[0] for k in ("current", "newest")] == [401, 200]
