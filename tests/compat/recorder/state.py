"""Has a daemon fill its state folder, and copies that folder into the records."""

import os
import shutil
import sqlite3
from contextlib import closing

from tests.compat import stored
from tests.compat.recorder.guest import steering_guest
from tests.compat.releases import RECORDED_UID

_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
_THINKING = {260: 100, 261: 85, 274: 70, 262: 55, 2: 40}  # "ab", </think>, "c", the end


def _turn(conversation, turn_id, message, **options):
    fields = {"conversation": conversation, "turn_id": turn_id, "message": message}
    return {"type": "turn", "options": {"seed": 7, "temperature": 0} | options} | fields


def _exactly(text):
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def record_state(release, daemon):
    """Return what the daemon reads back from the state, which is what later ones must read."""
    thinking = {"think": True, "presence_penalty": 100, "logit_bias": _THINKING}
    # A turn cannot take `tools`, so a call and its result are stored as the text that spells them.
    changes = [
        _turn("reasoning", "thought", "Think first.", logprobs=1, **thinking),
        _turn("reasoning", "cut short", "Think again.", max_tokens=2, **thinking),
        _turn("tools", "call", "Is it raining in Oslo?", regex=_exactly(_CALL)),
        _turn("tools", "result", "<tool_response>\nRain\n</tool_response>", regex="Yes"),
        {"type": "fork_conversation", "conversation": "tools", "target": "fork", "fork_id": "f"},
        _turn("fork", "stopped", "It's 4 °C 🌧", regex="Très froid", stop=" froid"),
        _turn("cleared", "forgotten", "Forget this.", regex="Yes"),
    ]
    with daemon.connect() as client, daemon.raw() as raw:
        client.conversation("reasoning")
        client.conversation("tools", system="You can call weather(city).")
        client.conversation("empty, with a naïve/name")
        cleared = client.conversation("cleared", system="Be brief.")
        for request in changes:
            raw.send(id=1, **request)
            raw.read_until("finished" if request["type"] == "turn" else "done")
        cleared.clear()
        names = client.conversations()
        imports = (release.folder / "imports.wat").read_text()
        controller = client.upload_controller(steering_guest(imports))
    _copy(daemon.state_dir, release.folder / "state")
    # A repeat is known by its id, so it needs none of the options.
    repeats = [{k: v for k, v in change.items() if k != "options"} for change in changes[:-1]]
    return {
        "conversations": stored.read_conversations(daemon, names),
        "repeats": [{"request": each, "answers": stored.repeat(daemon, each)} for each in repeats],
        "controllers": {controller: stored.run_controller(daemon, controller)},
    }


def _copy(state_dir, target):
    """The store is kept as SQL, which can be read and reviewed."""
    assert {path.name for path in state_dir.iterdir()} == {"conversations.sqlite3", "controllers"}
    uid = os.getuid()
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(
        state_dir / f"controllers/uid-{uid}", target / f"controllers/uid-{RECORDED_UID}"
    )
    with closing(sqlite3.connect(state_dir / "conversations.sqlite3")) as store:
        lines = list(store.iterdump())
        for pragma in ("application_id", "user_version"):
            ((value,),) = store.execute(f"PRAGMA {pragma}")
            lines.append(f"PRAGMA {pragma} = {value};")
    dump = "\n".join(lines).replace(f"'uid:{uid}'", f"'uid:{RECORDED_UID}'")
    opening = "-- The conversation store as this release's daemon wrote it."
    (target / "conversations.sql").write_text(f"{opening}\n{dump}\n", "utf-8")
