"""One stream of chat with a draft model and without: python -m tests.measure.drafts MODEL DRAFT"""

import statistics
import sys

from laneway_abi.defaults import cache_dir
from tests.support.daemons import Daemons

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me some tips for sleeping better.",
    "Write a short story about a lighthouse keeper.",
    "Draft an email that asks my landlord to fix the heating.",
    "What is the difference between a process and a thread?",
]

if __name__ == "__main__":
    model, draft = sys.argv[1:]
    with Daemons(model, cache_dir(), context=2048) as daemons:
        pair = daemons.start(draft_model=draft), daemons.start(speculate="off")
        print(*(line for line in pair[0].log.splitlines() if "draft" in line))
        for temperature in (0, 0.8):
            ratios = []
            for seed, question in enumerate(QUESTIONS):
                results = {}
                for daemon in pair[:: 1 if seed % 2 else -1]:
                    with daemon.connect() as client:
                        results[daemon] = client.chat(
                            [{"role": "user", "content": question}],
                            temperature=temperature,
                            top_k=40,
                            max_tokens=128,
                            seed=seed,
                        ).result()
                drafted, plain = map(results.get, pair)
                assert drafted.tokens == plain.tokens
                ratios.append(plain.usage.decode_ms / drafted.usage.decode_ms)
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"At temperature {temperature}: {statistics.median(ratios):.2f}x ({each})")
