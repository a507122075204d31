import codecs
import json
import os
import pty
import re
import signal
import subprocess
from importlib.metadata import version

import pytest

from tests.support.daemons import (
    ENDLESS,
    LANEWAY,
    REAL_MODEL,
    children_of,
    clean_environment,
    is_running,
    until,
)

QUESTION = "What is the capital of France?"
ANSWER = b"The capital of France is Paris.\n"
GREEDY = ["--temperature=0", "--max-tokens=7"]


@pytest.fixture
def environment(tmp_path, cache_dir):
    return clean_environment(
        LANEWAY_SOCKET=tmp_path / "none", LANEWAY_CACHE_DIR=cache_dir, LANEWAY_STATE_DIR=tmp_path
    )


@pytest.fixture
def laneway(environment):
    def run(*arguments, stdin=b""):
        return subprocess.run(
            [LANEWAY, *map(str, arguments)], input=stdin, capture_output=True, env=environment
        )

    return run


def test_run_starts_a_private_daemon_and_prints_only_the_reply(laneway):
    done = laneway("run", QUESTION, "--model", REAL_MODEL, *GREEDY)
    assert (done.returncode, done.stdout) == (0, ANSWER)


def test_run_uses_the_running_daemon_and_reads_a_pipe(laneway, real_daemon):
    before = real_daemon.status().totals.requests
    done = laneway(
        "run",
        "--socket",
        real_daemon.socket,
        *GREEDY,
        stdin=codecs.BOM_UTF8 + QUESTION.encode(),
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, ANSWER, b"")
    assert real_daemon.status().totals.requests == before + 1


def test_a_prompt_needs_no_quotes(laneway, real_daemon):
    done = laneway("run", *QUESTION.split(), "--socket", real_daemon.socket, *GREEDY)
    assert (done.returncode, done.stdout) == (0, ANSWER)


def test_runs_flags_reach_the_request(laneway, real_daemon, client):
    flags = ["--socket", real_daemon.socket, "--seed", 3, "--max-tokens", 8, "--temperature", 1.2]
    options = {"seed": 3, "max_tokens": 8, "temperature": 1.2}
    messages = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Once"}]
    assert (
        laneway("run", "Once", "--raw", *flags).stdout.decode()
        == client.generate("Once", **options).result().text + "\n"
    )
    assert (
        laneway("run", "Once", "--system", "Rhyme.", *flags).stdout.decode()
        == client.chat(messages, **options).result().text + "\n"
    )


@pytest.mark.parametrize(
    ("stdin", "message"), [(b"\r\n", b"the prompt is empty"), ("hi".encode("utf-16"), b"not UTF-8")]
)
def test_unusable_input_is_one_line_of_error(laneway, real_daemon, stdin, message):
    done = laneway("run", "--socket", real_daemon.socket, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert message in done.stderr


def test_run_says_why_a_model_cannot_load(laneway, tmp_path):
    done = laneway("run", "Hello", "--model", tmp_path / "absent")
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"there is no folder" in done.stderr


def test_a_terminal_gets_a_chat(real_daemon, environment, client):
    ours, theirs = pty.openpty()
    command = [
        LANEWAY,
        "run",
        "--socket",
        real_daemon.socket,
        *GREEDY,
    ]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, env=environment) as chat:
        os.write(ours, f"{QUESTION}\nAnd of Italy?\n\x04".encode())
        output = chat.stdout.read().decode()
    for fd in (ours, theirs):
        os.close(fd)
    turns = zip(
        ["user", "assistant", "user"],
        [QUESTION, ANSWER.decode().strip(), "And of Italy?"],
        strict=True,
    )
    second = client.chat(
        [{"role": r, "content": c} for r, c in turns], temperature=0, max_tokens=7
    ).result()
    assert (chat.returncode, output) == (0, f"{ANSWER.decode()}{second.text}\n")


def test_the_private_daemon_ends_with_a_killed_run(environment):
    command = [LANEWAY, "run", "1, 2, 3, 4,", "--raw", "--temperature", "0", "--model", REAL_MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as run:
        run.stdout.read(1)
        (daemon,) = children_of(run.pid)
        processes = [daemon, *children_of(daemon)]
        run.kill()
    assert len(processes) == 3
    until(lambda: not any(map(is_running, processes)))


def test_status(laneway, real_daemon):
    report = json.loads(laneway("status", "--json", "--socket", real_daemon.socket).stdout)
    assert (report["ready"], report["model"], report["context"]) == (True, REAL_MODEL, 8192)
    shown = laneway("status", "--socket", real_daemon.socket).stdout.decode()
    assert "is ready" in shown
    assert str(report["workers"][0]["pid"]) in shown
    assert f"/{report['workers'][0]['kv_tokens']:,}" in shown
    assert "…" not in shown
    absent = laneway("status")
    assert (absent.returncode, b"no daemon is listening" in absent.stderr) == (1, True)


def test_pull_packs_the_weights(laneway, tiny_model, tmp_path):
    done = laneway("pull", tiny_model, "--weights", "q4", "--cache-dir", tmp_path)
    (packed,) = tmp_path.glob("*-q4-*.weights")
    assert (done.returncode, done.stdout.decode().split()[-1]) == (0, str(packed))


def test_serve_explains_its_flags(laneway):
    assert b"--kv-tokens" in laneway("serve", "--help").stdout
    done = laneway("serve", "--lanes", "none")
    assert (done.returncode, b"--lanes cannot be 'none'" in done.stderr) == (2, True)


def test_the_version_is_the_distributions(laneway):
    assert laneway("--version").stdout.decode() == f"laneway {version('laneway')}\n"


def test_top_shows_lanes_and_rates_until_interrupted(real_daemon, environment, client):
    ours, theirs = pty.openpty()
    command = [LANEWAY, "top", "--socket", real_daemon.socket, "--interval", "0.05"]
    with (
        client.generate("Once", priority="background", **ENDLESS),
        subprocess.Popen(command, stdout=theirs, env=environment | {"TERM": "xterm"}) as top,
    ):
        screen = b""
        while not re.search(rb"(?s)[1-9][\d,]* generated, .*KV tokens.*background +decode", screen):
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGINT)
    os.close(ours)
    os.close(theirs)
    assert top.returncode == 0
