"""The Ray Serve application is built here, from its gateways and replicas.

Ray can run it directly: serve run laneway_daemon.cluster.app:build model=M replicas=2
"""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from laneway_daemon.cluster.gateway import Gateway
from laneway_daemon.cluster.replica import Replica
from laneway_daemon.cluster.settings import cluster_settings
from laneway_daemon.configuration import settings_from
from laneway_daemon.doors.http.server import MAX_OPEN_REQUESTS
from laneway_daemon.doors.keys import Key, keys_for
from laneway_daemon.settings import Settings

QUIET = {"log_level": "WARNING", "enable_access_log": False}
# Ray's queues know no priorities, so they stay empty, and a daemon's own fill and refuse.
_UNQUEUED = 16 * MAX_OPEN_REQUESTS
# Ray runs its workers at nice 15, where any busy program would starve them and their daemons.
_NOT_NICED = {"runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}}}


def build(arguments: dict[str, Any]) -> Any:
    """Return the Ray Serve application for `serve run`, from its KEY=VALUE arguments.

    Those are `replicas` (2 by default), `gateways` (1 by default) and the settings of Laneway's
    TOML file.
    """
    table = dict(arguments)
    replicas, gateways = int(table.pop("replicas", 2)), int(table.pop("gateways", 1))
    settings = settings_from(table, "the application's arguments")
    keys = keys_for(settings)
    return assemble(settings, keys, replicas, gateways)


def assemble(
    settings: Settings, keys: list[Key], replicas: int, gateways: int, home: str | None = None
) -> Any:
    """Return the Ray Serve application: `gateways` copies of Gateway, over `replicas` of Replica.

    Without the setting `threads`, a daemon takes all of its node's cores, so no node gets two.
    `home` is the daemons' HOME, for when Ray runs with another.
    """
    settings = cluster_settings(settings)
    placement: dict[str, Any] = {"max_replicas_per_node": 1} if not settings.threads else {}
    daemons = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": (settings.threads or 1) * settings.workers} | _NOT_NICED,
        max_ongoing_requests=_UNQUEUED,
        max_constructor_retry_count=2,
        health_check_period_s=2,
        health_check_timeout_s=settings.hang_timeout,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=QUIET,
        request_router_config=RequestRouterConfig(
            request_router_class="laneway_daemon.cluster.router.PrefixRouter",
            request_router_kwargs={
                "room": settings.lanes * settings.workers,
                "alone": gateways == 1,
            },
        ),
        **placement,
    )
    gateway = serve.deployment(
        Gateway,
        num_replicas=gateways,
        ray_actor_options={"num_cpus": 0} | _NOT_NICED,
        max_ongoing_requests=_UNQUEUED,
        logging_config=QUIET,
    )
    return gateway.bind(settings, keys, daemons.bind(settings, home))
