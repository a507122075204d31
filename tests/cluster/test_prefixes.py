"""Which replica a request goes to, and what a daemon does for a proxy."""

import pytest

from laneway_abi.protocol.requests import Chat, Generate, Message
from laneway_daemon.cluster.prefixes import ReplicaChooser, prefixes_of
from laneway_daemon.configuration import as_flags, load_settings, settings_from

LONG = "You answer questions about a long manual. " * 30
EVEN = {"a": 0, "b": 0, "c": 0}


def chat(*texts, owner="me"):
    return prefixes_of(Chat(0, [Message("user", text) for text in texts]), owner)


def test_a_conversation_stays_and_strangers_spread():
    chooser = ReplicaChooser(room=4)
    first = [chooser.choose(chat("Be brief.", f"Topic {i}"), EVEN) for i in range(6)]
    assert first == ["a", "b", "c"] * 2
    later = [
        chooser.choose(chat("Be brief.", f"Topic {i}", "Yes", "And?"), EVEN) for i in (4, 2, 0)
    ]
    assert later == ["b", "c", "a"]


@pytest.mark.parametrize("make", [chat, lambda text: prefixes_of(Generate(0, text), "me")])
def test_a_shared_opening_draws_requests_while_there_is_room(make):
    chooser = ReplicaChooser(room=4)
    assert chooser.choose(make(LONG + "1"), EVEN) == "a"
    assert chooser.choose(make(LONG + "2"), EVEN | {"a": 3}) == "a"
    assert chooser.choose(make(LONG + "3"), {"a": 9, "b": 9, "c": 9}) == "a"
    assert chooser.choose(make(LONG + "4"), {"a": 4, "b": 2, "c": 1}) == "c"
    assert chooser.choose(make(LONG + "5"), {"a": 1, "b": 0}) == "b"


def test_the_longest_match_wins_and_owners_are_apart():
    chooser = ReplicaChooser(room=1)
    assert chooser.choose(chat(LONG, "Mine"), EVEN) == "a"
    assert chooser.choose(chat(LONG, "Yours"), {"a": 1, "b": 0}) == "b"
    assert chooser.choose(chat(LONG, "Mine", "Yes", "And?"), EVEN) == "a"
    assert chooser.choose(chat(LONG, "Mine", owner="you"), EVEN | {"a": 0.5, "b": 0.5}) == "c"


def test_gateways_that_saw_different_turns_agree():
    def choose(*texts):
        messages = [Message("system", texts[0]), *(Message("user", text) for text in texts[1:])]
        return ReplicaChooser(room=4, alone=False).choose(
            prefixes_of(Chat(0, messages), "me"), EVEN
        )

    first = [choose("Be brief.", f"Topic {i}") for i in range(30)]
    assert set(first) == set(EVEN)
    assert [choose("Be brief.", f"Topic {i}", LONG, "And?") for i in range(30)] == first
    assert len({choose(LONG, f"Topic {i}") for i in range(30)}) == 1


def test_settings_reach_a_replica_whole():
    table = {"model": ["-a b", "c=d"], "Allow-Controllers": True, "lanes": "3", "hang_timeout": 2.5}
    settings = settings_from(table | {"allow_host": "x,y", "unload_after": 0}, "a test")
    assert (settings.lanes, settings.allow_host) == (3, ["x", "y"])
    assert load_settings(as_flags(settings), {}) == settings


def test_a_proxys_tenants_share_no_cached_prefix(real_daemon):
    def cached(tenant):
        with real_daemon.raw(greet=False) as raw:
            raw.send(type="hello", protocol=1, tenant=tenant, client="c")
            raw.send(type="generate", id=1, prompt="A tenant's secret", options={"max_tokens": 1})
            return raw.read_until("finished")[-1]["usage"]["cached_tokens"] > 0

    assert [cached(tenant) for tenant in "abab"] == [False, False, True, True]
