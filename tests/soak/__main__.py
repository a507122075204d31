"""These long runs fail on a wrong reply or a leak, and print what they measured."""

import argparse

from laneway_abi.defaults import cache_dir
from tests.soak.disk import disk
from tests.soak.kills import kills
from tests.soak.leaks import leaks
from tests.soak.pressure import pressure
from tests.support.daemons import REAL_MODEL, Daemons

SOAKS = {"kills": kills, "pressure": pressure, "leaks": leaks, "disk": disk}

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("soaks", nargs="*", help=f"any of {', '.join(SOAKS)}; by default, all")
parser.add_argument("--model", default=REAL_MODEL, help="with at least 30,000 tokens")
arguments = parser.parse_args()
for name in arguments.soaks or SOAKS:
    with Daemons(arguments.model, cache_dir()) as daemons:
        print(f"{name}: {SOAKS[name](daemons)}", flush=True)
