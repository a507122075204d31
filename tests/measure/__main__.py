"""Figures that need more than a client can see: python -m tests.measure [NAME...]"""

import sys
import tempfile
from pathlib import Path

from tests.measure import accuracy, hooks, hop, overhead, perplexity, start
from tests.support.daemons import REAL_MODEL, Daemons

MEASURES = {
    "overhead": overhead.measure,
    "start": start.measure,
    "grammar": hooks.grammar,
    "controller": hooks.controller,
    "hop": hop.measure,
    "accuracy": lambda daemons: accuracy.main(),
    "perplexity": lambda daemons: perplexity.main(),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        for name in sys.argv[1:] or MEASURES:
            with Daemons(REAL_MODEL, Path(cache)) as daemons:
                MEASURES[name](daemons)
