"""A request's date is all that its chat template sees of the clock."""

import subprocess
from datetime import date, datetime, timedelta, timezone

import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import ANY_PORT, LANEWAY, Daemons, clean_environment

EAST, WEST = {"TZ": "AAA-14"}, {"TZ": "BBB+12"}  # 26 hours apart, so never on one day
HELLO = [{"role": "user", "content": "hello"}]
PACED = {"seed": 1, "max_tokens": 80, "ignore_eos": True, "logits": True}
TEMPLATE = "{{ strftime_now('%F %T') }}{{ '!' * strftime_now('%d') | int }}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def daemon(cache_dir, tmp_path_factory):
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("dated"), template=TEMPLATE)
    with Daemons(model, cache_dir) as daemons:
        yield daemons.prepare(http=ANY_PORT).launch(environment=EAST).wait_ready()


def test_a_template_sees_the_requests_date_at_midnight(daemon):
    with daemon.raw() as raw, daemon.connect() as client:
        raw.send(type="chat", id=1, messages=HELLO, options={"date": "2001-02-03", "max_tokens": 0})
        ticket = raw.read()["ticket"]
        assert client.detokenize(ticket["prompt"]).startswith("2001-02-03 00:00:00!!!<s>")
        assert ticket["date"] == "2001-02-03"


@pytest.mark.parametrize("bad", ["today", "2001-02-30", 20010203, datetime(2001, 2, 3, 4)])
def test_what_is_no_date_is_refused_by_name(daemon, bad):
    with daemon.connect() as client, pytest.raises(laneway.InvalidRequest, match=r"^date: "):
        client.chat(HELLO, date=bad)


def test_every_dialect_takes_a_date(daemon):
    def counts(day):
        ask = {"messages": HELLO, "max_tokens": 1, "date": day}
        items = {"input": HELLO, "max_output_tokens": 1, "date": day}
        ollama = {"stream": False, "options": {"num_predict": 1, "date": day}}
        used = daemon.http("/v1/messages", ask)[2]["usage"]
        return [
            daemon.http("/v1/chat/completions", ask)[2]["usage"]["prompt_tokens"],
            daemon.http("/v1/responses", items)[2]["usage"]["input_tokens"],
            used["input_tokens"] + used["cache_read_input_tokens"],
            daemon.http("/v1/messages/count_tokens", ask)[2]["input_tokens"],
            daemon.http("/api/chat", ollama | {"messages": HELLO})[2]["prompt_eval_count"],
            daemon.http("/api/generate", ollama | {"prompt": "hello"})[2]["prompt_eval_count"],
        ]

    first = counts("2001-02-01")
    assert (first, counts("2001-02-21")) == ([first[0]] * 6, [first[0] + 20] * 6)


def test_the_run_command_takes_a_date(daemon):
    def tokens_so_far():
        totals = daemon.status().totals
        return totals.computed_tokens + totals.cached_tokens

    def prompt_tokens(day):
        before = tokens_so_far()
        flags = [f"--date={day}", "--max-tokens=1", f"--socket={daemon.socket}"]
        subprocess.run([LANEWAY, "run", "hello", *flags], env=clean_environment(), check=True)
        return tokens_so_far() - before

    assert prompt_tokens("2001-02-21") - prompt_tokens("2001-02-01") == 20


def test_a_stream_keeps_its_date_on_a_daemon_with_another_and_a_request_can_fix_it(daemon):
    def today_in_the_east():
        return datetime.now(timezone(timedelta(hours=14))).date()

    with daemon.connect() as client:
        before, stream = today_in_the_east(), client.chat(HELLO, **PACED)
        next(stream)
        after = today_in_the_east()
        daemon.kill()
        daemon.launch(environment=WEST)
        resumed = stream.result()
        assert isinstance(resumed.date, date)
        assert before <= resumed.date <= after

        local = client.chat(HELLO, **PACED).result()
        assert (local.date != resumed.date, local.tokens != resumed.tokens) == (True, True)
        for spelling in (resumed.date, resumed.date.isoformat()):
            fixed = client.chat(HELLO, date=spelling, **PACED).result()
            assert (fixed.date, fixed.tokens) == (resumed.date, resumed.tokens)
