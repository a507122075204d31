"""The launcher deploys a cluster on a running Ray or a private one, until a signal comes."""

import logging
import os
import secrets
import signal
import site
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from laneway_abi.errors import Unavailable
from laneway_daemon.cluster.settings import cluster_settings
from laneway_daemon.doors.keys import keys_for
from laneway_daemon.doors.listeners import http_address, listen_http, url_of
from laneway_daemon.machine import Machine
from laneway_daemon.models import resolve_models
from laneway_daemon.settings import Settings

log = logging.getLogger("laneway")

APPLICATION = "laneway"
_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; little passes through it


def launch(settings: Settings, replicas: int, gateways: int, address: str | None) -> None:
    """Deploy a cluster on the Ray at `address`, and block until SIGINT or SIGTERM ends it.

    With no address, a private Ray is started on this machine. Raise Unavailable if deploying fails.
    """
    settings = cluster_settings(settings)
    host, port = http_address(settings)
    keys = keys_for(settings)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        home, options = None, {"address": address}
        if not address:
            with listen_http(settings) as trial:  # Ray is slow to say that a port is taken
                port = trial.getsockname()[1]
            share = max(1, Machine().usable_cpus() // (replicas * settings.workers))
            settings = replace(settings, threads=settings.threads or share)
            home = str(Path.home())
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="laneway-", ignore_cleanup_errors=True)
            )
            options = _configure_private_ray(
                folder, replicas * settings.workers * (settings.threads or 1)
            )

        import ray  # only now: it reads the environment as it is imported
        from ray import serve

        from laneway_daemon.cluster.app import QUIET, assemble

        stack.callback(ray.shutdown)
        try:
            ray.init(**options, logging_level=logging.WARNING)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's
            serve.start(http_options={"host": host, "port": port}, logging_config=QUIET)
            if address:
                stack.callback(serve.delete, APPLICATION)
            serve.run(assemble(settings, keys, replicas, gateways, home), name=APPLICATION)
        except (OSError, RuntimeError, ValueError, serve.exceptions.RayServeException) as e:
            raise Unavailable(f"cannot deploy on Ray: {str(e).strip().splitlines()[-1]}") from None
        log.info(
            "serving %s on %d replicas at %s",
            ", ".join(model.name for model in resolve_models(settings, {})),
            replicas,
            url_of(host, port),
        )
        while True:
            signal.pause()


def _configure_private_ray(folder: str, cpus: int) -> dict[str, Any]:
    """Set `os.environ` for a Ray that stays on this machine, and return `ray.init`'s options.

    Even with usage reporting off, Ray asks the clouds' metadata addresses where it is, unless its
    home folder describes a cluster. So `folder` becomes its HOME, and gets such a file.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=folder,
        PYTHONUSERBASE=site.getuserbase(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps it on loopback
        RAY_AUTH_MODE="token",  # or any user of this machine could run code in it
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",  # for Serve's own processes too
    )
    return {
        "address": "local",
        "num_cpus": cpus,
        "num_gpus": 0,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "_temp_dir": folder,
    }
