"""Waits for a daemon that this process started."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import laneway

_WAIT_S = 0.05


def when_ready(daemon: subprocess.Popen[bytes], socket: Path) -> laneway.Client | None:
    """A client that does not reconnect, or None if the daemon stops first."""
    while daemon.poll() is None:
        try:
            with ExitStack() as stack:
                client = laneway.connect(socket, wait_s=_WAIT_S, reconnect_s=0)
                stack.enter_context(client)
                if len(client.status().models) == 1:
                    client.tokenize("")  # answered once the model has loaded
                stack.pop_all()
                return client
        except laneway.Unavailable:
            continue
        except laneway.ShuttingDown:
            break
    return None
