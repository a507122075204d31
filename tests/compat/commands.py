"""Runs the installed commands, and reads their flags out of their help."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.daemons import LANEWAY, clean_environment

INSTALLED = Path(LANEWAY).parent
_FLAG = r"--?[a-z][a-z0-9-]*"
# A flag's entry starts near the margin, perhaps inside a box, and runs on in deeper lines.
_ENTRY = re.compile(r"^\W{1,7}?(?=--?[a-z])(.*(?:\n\W {7,}.*)*)", re.MULTILINE)


def run(line, home, *, programs=INSTALLED, **variables):
    """Run a command line in `home`, which also stands in for the user's own folders."""
    program, *arguments = shlex.split(line)
    folders = ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR")
    return subprocess.run(
        [programs / program, *arguments],
        cwd=home,
        env=clean_environment(**dict.fromkeys(folders, home), **variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def run_beside(daemon, line, **options):
    return run(line.replace("$DAEMON_PID", str(daemon.process.pid)), daemon.folder, **options)


def describe_command(command, home):
    """Give each flag's default and variable, as far as the help tells them."""
    shown = run(f"{command} --help", home, COLUMNS=400, TERMINAL_WIDTH=400, TERM="dumb")
    assert shown.returncode == 0, shown.stderr
    flags, required = {}, []
    for entry in _ENTRY.findall(shown.stdout):
        words = " ".join(entry.replace("│", " ").split())
        names = re.match(rf"({_FLAG}(?: [A-Z]+(?=,))?[ ,/]*)+", words)[0]
        facts = {}
        if default := re.search(r"[\[( ]default: \(?([^\]);]+)", words):
            facts["default"] = default[1]
        if variable := re.search(r"LANEWAY_[A-Z_]+", words):
            facts["variable"] = variable[0]
        flags |= dict.fromkeys(re.findall(_FLAG, names), facts)
        required += re.findall(_FLAG, names) if "required]" in words else []
    return {"required": required, "flags": flags}


def status_json(daemon, **options):
    """Run `laneway status --json` while a stream holds a lane, so that no list is empty."""
    held = {"logits": True, "ignore_eos": True, "max_tokens": 100}
    with daemon.connect() as client, client.generate("hello", **held) as stream:
        next(stream)
        shown = run_beside(daemon, "laneway status --json --socket socket", **options)
        stream.cancel()
        stream.result()
    assert shown.returncode == 0, shown.stderr
    return json.loads(shown.stdout)
