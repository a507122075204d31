"""A command that starts a daemon of its own waits here until the daemon can serve."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import laneway

_WAIT_S = 0.05


def connect_when_ready(daemon: subprocess.Popen[bytes], socket: Path) -> laneway.Client | None:
    """Wait for a daemon to serve, and return a client of it, or None if it stops first.

    If it loads a model as it starts, this waits for that too. The client does not reconnect.
    """
    while daemon.poll() is None:
        try:
            with ExitStack() as stack:
                client = laneway.connect(socket, wait_s=_WAIT_S, reconnect_s=0)
                stack.enter_context(client)
                for model in client.status().models[:1]:
                    if model.state != "unloaded":
                        client.tokenize("", model=model.name)  # answered once it has loaded
                stack.pop_all()
                return client
        except laneway.Unavailable:
            continue
        except laneway.ShuttingDown:
            break
    return None
