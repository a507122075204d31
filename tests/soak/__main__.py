"""Long runs on SmolLM2-135M. They fail on a wrong reply or a leak, and print what they measured.

usage: python -m tests.soak [kills] [pressure] [leaks]
"""

import sys

from laneway_abi.defaults import cache_dir
from tests.soak.kills import kills
from tests.soak.leaks import leaks
from tests.soak.pressure import pressure
from tests.support.daemons import REAL_MODEL, Daemons

SOAKS = {"kills": kills, "pressure": pressure, "leaks": leaks}

for name in sys.argv[1:] or SOAKS:
    with Daemons(REAL_MODEL, cache_dir()) as daemons:
        print(f"{name}: {SOAKS[name](daemons)}", flush=True)
