"""One stream of chat with a draft model and without: python -m tests.measure.drafts MODEL DRAFT"""

import statistics
import sys
import time

from laneway_abi.defaults import cache_dir
from tests.support.daemons import ANY_PORT, Daemons

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me some tips for sleeping better.",
    "Write a short story about a lighthouse keeper.",
    "Draft an email that asks my landlord to fix the heating.",
    "What is the difference between a process and a thread?",
]


def ask(daemon, question, **settings):
    """The reply's text and length through HTTP, and the seconds that it took, prompt and all."""
    body = {"messages": [{"role": "user", "content": question}], "top_k": 40, "max_tokens": 128}
    began = time.perf_counter()
    _, _, reply = daemon.http("/v1/chat/completions", body | settings)
    seconds = time.perf_counter() - began
    return (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]), seconds


if __name__ == "__main__":
    model, draft = sys.argv[1:]
    with Daemons(model, cache_dir(), context=2048, http=ANY_PORT) as daemons:
        pair = daemons.start(draft_model=draft), daemons.start(speculate="off")
        print(*(line for line in pair[0].log.splitlines() if "draft" in line))
        for temperature in (0, 0.8):
            ratios = []
            for seed, question in enumerate(QUESTIONS):
                results = {
                    daemon: ask(daemon, question, temperature=temperature, seed=seed)
                    for daemon in pair[:: 1 if seed % 2 else -1]
                }
                (drafted, drafted_s), (plain, plain_s) = map(results.get, pair)
                assert drafted == plain
                ratios.append(plain_s / drafted_s)
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"At temperature {temperature}: {statistics.median(ratios):.2f}x ({each})")
