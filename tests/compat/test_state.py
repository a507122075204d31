"""What a release's daemon stored opens, whole, in today's."""

import pytest

from tests.compat import stored
from tests.compat.comparison import assert_kept


def test_every_conversation_has_its_whole_history(release, daemon):
    recorded = release.record("state")["conversations"]
    assert_kept(recorded, stored.read_conversations(daemon, recorded))


def test_a_stored_turn_is_repeated_with_its_reasoning_and_its_usage(release, daemon):
    for repeat in release.record("state")["repeats"]:
        name = str(repeat["request"])
        assert_kept({name: repeat["answers"]}, {name: stored.repeat(daemon, repeat["request"])})


def test_a_stored_conversation_goes_on_from_its_history(release, daemon):
    options = {"max_tokens": 4, "ignore_eos": True, "seed": 7}
    with daemon.connect() as client:
        for name in release.record("state")["conversations"]:
            copy = client.conversation(name).fork("going on")  # the others read the original
            messages = [*copy.history(), {"role": "user", "content": "And now?"}]
            turn = copy.send("And now?", **options).result()
            history = copy.history()
            copy.delete()
            chat = client.chat(messages, **options).result()
            assert turn.usage.prompt_tokens == chat.usage.prompt_tokens
            assert (history[: len(messages) - 1], history[-1]["content"]) == (
                messages[:-1],
                chat.text,
            )


def test_a_stored_controller_runs_by_its_id_with_all_its_imports(release, daemon):
    recorded = release.record("state")["controllers"]
    assert_kept(recorded, {each: stored.run_controller(daemon, each) for each in recorded})


@pytest.mark.compat
@pytest.mark.parametrize(
    ("variables", "state", "socket"),
    [
        ({}, ".local/state/laneway", ".local/state/laneway/laneway.sock"),
        ({"XDG_STATE_HOME": "a", "XDG_RUNTIME_DIR": "b"}, "a/laneway", "b/laneway/laneway.sock"),
        ({"STATE_DIRECTORY": "a", "RUNTIME_DIRECTORY": "b"}, "a", "b/laneway.sock"),
    ],
    ids=["home", "XDG", "systemd"],
)
def test_the_state_and_the_socket_are_in_the_same_places_by_default(
    release, daemons, variables, state, socket
):
    daemon = release.prepare(daemons)
    release.restore_state(daemon.folder / state)
    unset = ["XDG_STATE_HOME", "XDG_RUNTIME_DIR", "STATE_DIRECTORY", "RUNTIME_DIRECTORY"]
    environment = dict.fromkeys(unset, "") | {"HOME": daemon.folder}
    environment |= {name: daemon.folder / folder for name, folder in variables.items()}
    daemon.socket = daemon.folder / socket
    daemon.launch(environment=environment, model=["~/model", "~/other"])  # so neither loads
    with daemon.wait_ready().connect() as client:
        assert client.conversations() == list(release.record("state")["conversations"])
