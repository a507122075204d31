"""`laneway run` reads a pipe beside its prompt, and chats on a terminal."""

import os
import pty
import re
import signal
import subprocess

import pytest

from tests.support.daemons import LANEWAY, clean_environment, until

GREEDY = {"temperature": 0, "max_tokens": 7}
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


@pytest.fixture
def run(real_daemon, tmp_path):
    def run(*arguments, **streams):
        command = [LANEWAY, "run", "--temperature=0", "--max-tokens=7", *arguments]
        environment = clean_environment(
            LANEWAY_SOCKET=real_daemon.socket, XDG_STATE_HOME=tmp_path, TERM="xterm"
        )
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen(command, env=environment, text=True, **streams)

    return run


def reply(client, *texts, system=None, **options):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
    return client.chat(messages, **GREEDY | options).result()


def test_a_prompt_and_a_pipe_are_both_used(run, client):
    out, stats = run("Name its capital.", "--stats", stdin=subprocess.PIPE).communicate("Italy\r\n")
    wanted = reply(client, "Name its capital.\n\nItaly\n")
    assert out == f"{wanted.text}\n"
    assert stats.startswith(f"[{wanted.usage.prompt_tokens} prompt tokens")


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "piped", "prompt", "remark"),
    [
        ([], "", "Hi", "nothing for 3 s, so the prompt goes on without it"),
        ([], "Rome", "Hi\n\nRome", "with its first 4 bytes"),
        (["--no-stdin"], "Rome", "Hi", ""),
    ],
)
def test_a_pipe_that_stays_open_does_not_hang_a_script(run, client, flags, piped, prompt, remark):
    with run("Hi", *flags, stdin=subprocess.PIPE) as process:
        print(piped, end="", file=process.stdin, flush=True)
        out, errors = process.stdout.read(), process.stderr.read()
    assert (out, remark in errors, bool(errors)) == (
        f"{reply(client, prompt).text}\n",
        True,
        bool(remark),
    )


class Terminal:
    """A chat whose editor is on a terminal, and whose replies go to a pipe."""

    def __init__(self, run, *flags):
        self.ours, theirs = pty.openpty()
        self.process = run("--no-stats", *flags, stdin=theirs, stderr=theirs)
        os.close(theirs)
        self.await_prompt()

    def await_prompt(self):
        """Give what was shown until the editor started again, which turns on bracketed paste."""
        shown = ""
        while "\x1b[?2004h" not in shown:
            shown += os.read(self.ours, 1).decode(errors="replace")
        return ESCAPES.sub("", shown)

    def press(self, keys):
        os.write(self.ours, keys.encode())

    def enter(self, *entries):
        for entry in entries:
            self.press(f"{entry}\r")
            shown = self.await_prompt()
        return shown

    def leave(self, keys="\x04"):
        self.press(keys)
        replies = self.process.communicate()[0]
        os.close(self.ours)
        assert self.process.returncode == 0
        return replies


@pytest.mark.long
def test_a_chat_has_editing_several_lines_and_a_lasting_history(run, client, tmp_path):
    terminal = Terminal(run)
    terminal.enter("a river\x01Name ", "/clear", '"""Name', "  two", 'lakes"""', "/clear")
    terminal.enter("Name\x1b\r  two\x1b\rlakes", "/clear", "\x1b[200~Name\r  two\rlakes\x1b[201~")
    river, lakes = (
        reply(client, text).text + "\n" for text in ("Name a river", "Name\n  two\nlakes")
    )
    assert terminal.leave() == river + 3 * lakes
    terminal = Terminal(run)
    terminal.enter("\x12a riv\r")
    assert terminal.leave() == river
    assert (tmp_path / "laneway/chat-history").stat().st_mode & 0o777 == 0o600


@pytest.mark.long
def test_slash_commands_change_the_chat(run, client, tmp_path):
    terminal = Terminal(run, "--no-history")
    assert "/retry" in terminal.enter("/help")
    assert "no command /nope" in terminal.enter("/nope")
    assert "temperature: " in terminal.enter("/set temperature -1")
    assert "this daemon serves" in terminal.enter("/model other")
    terminal.enter("/system Rhyme.", "/etc/hosts is what?", "/set max_tokens 3", "/stats")
    assert "3 tokens" in terminal.enter("/retry")
    terminal.enter("Why?")
    first, again = (
        reply(client, "/etc/hosts is what?", system="Rhyme.", max_tokens=n) for n in (7, 3)
    )
    last = reply(client, "/etc/hosts is what?", again.text, "Why?", system="Rhyme.", max_tokens=3)
    assert terminal.leave("/bye\r") == f"{first.text}\n{again.text}\n{last.text}\n"
    assert not (tmp_path / "laneway").exists()


@pytest.mark.long
def test_ctrl_c_stops_only_the_reply(run, client):
    terminal = Terminal(run, "--raw")
    terminal.enter("/set max_tokens 8000")
    terminal.press("1, 2, 3, 4,\r")
    until(lambda: any(lane.generated_tokens > 1 for lane in client.status().lanes))
    terminal.process.send_signal(signal.SIGINT)
    terminal.await_prompt()
    until(lambda: not client.status().lanes)
    terminal.press("half a line\x03")
    terminal.await_prompt()
    terminal.enter("/set max_tokens 7", "Once")
    assert terminal.leave().endswith(client.generate("Once", **GREEDY).result().text + "\n")
