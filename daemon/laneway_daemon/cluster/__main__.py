"""A cluster starts here, when `laneway cluster` replaces itself with this module."""

import argparse
import importlib.util
import logging
import os
import sys

from laneway_abi.errors import Error
from laneway_abi.extras import missing_extra
from laneway_abi.processes.children import EXIT_BAD_SETTINGS, EXIT_CANNOT_START
from laneway_daemon.cluster.launch import launch
from laneway_daemon.configuration import load_settings
from laneway_daemon.observe.logs import start_logging
from laneway_daemon.settings import SettingsError

log = logging.getLogger("laneway")


def main() -> int:
    """Read the flags, serve a cluster until interrupted, and return the exit status."""
    parser = argparse.ArgumentParser(
        "laneway cluster",
        usage="%(prog)s --http HOST:PORT [--replicas N] [--address RAY_ADDRESS] [FLAG...]",
        description="Serve on Ray Serve, with one daemon for each replica, until interrupted.",
        epilog="It also takes the flags of `laneway serve`, such as --model and --api-key-file.",
        allow_abbrev=False,
    )
    parser.add_argument("--replicas", type=int, default=2, metavar="N", help="(default: 2)")
    parser.add_argument(
        "--gateways", type=int, default=1, metavar="N", help="processes for HTTP (default: 1)"
    )
    parser.add_argument("--address", help="a running Ray's; by default a local one is started")
    own, rest = parser.parse_known_args()
    start_logging("info")
    try:
        settings = load_settings(rest, os.environ)
        start_logging(settings.log_level)
        if not settings.http:
            raise SettingsError("a cluster serves only HTTP; give --http HOST:PORT")
        if min(own.replicas, own.gateways) < 1:
            raise SettingsError("--replicas and --gateways must be at least 1")
        if not importlib.util.find_spec("ray"):
            raise SettingsError(missing_extra("a cluster", "ray"))
        launch(settings, own.replicas, own.gateways, own.address)
    except (SettingsError, Error) as error:
        log.error("%s", error)
        return EXIT_CANNOT_START if isinstance(error, Error) else EXIT_BAD_SETTINGS
    return 0


if __name__ == "__main__":
    sys.exit(main())
