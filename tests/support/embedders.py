"""Embedding models and rerankers for the tests, with what sentence-transformers computes."""

import json
import shutil
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "fixtures/embedders"
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
EMBEDDERS = [name for name in NAMES if not name.endswith("reranker")]
RERANKERS = [name for name in NAMES if name.endswith("reranker")]
REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def reference(name):
    return json.loads((FOLDER / name / "reference.json").read_text())


def real_reference(kind):
    return json.loads((FOLDER / "real.json").read_text())[kind]


def copy(name, folder, changes=()):
    """`changes` maps the names of JSON files to fields for them, to a whole list, or to None."""
    shutil.copytree(FOLDER / name, folder)
    for file, change in dict(changes).items():
        path = folder / file
        if change is None:
            path.unlink()
        else:
            whole = json.loads(path.read_text()) | change if isinstance(change, dict) else change
            path.write_text(json.dumps(whole))
    return folder


def cosines(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def scores_in_order(hits):
    return np.array([hit.score for hit in sorted(hits, key=lambda hit: hit.index)])
