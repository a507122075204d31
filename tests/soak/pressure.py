"""64 requests that need eight times the KV pool."""

import random
import time

REQUESTS, PROMPT, REPLY = 64, 160, 96


def pressure(daemons):
    rng = random.Random(0)
    prompts = [rng.choices(range(1000, 30000), k=PROMPT) for _ in range(REQUESTS)]
    options = {"seed": 1, "max_tokens": REPLY, "ignore_eos": True}
    with daemons.start(share_prefixes="off").connect() as client:
        wanted = [client.generate(prompt, **options).result().tokens for prompt in prompts]
    pool = REQUESTS * (PROMPT + REPLY) // 8
    with daemons.start(kv_tokens=pool).connect() as client:
        began = time.monotonic()
        streams = [client.generate(prompt, **options) for prompt in prompts]
        assert [stream.result().tokens for stream in streams] == wanted
        seconds, totals = time.monotonic() - began, client.status().totals
    return (
        f"{REQUESTS} requests of {PROMPT + REPLY} tokens in a pool of {pool}, all equal to their "
        "solo replies, in "
        f"{seconds:.1f} s; {totals.preemptions} preemptions, and {totals.computed_tokens} tokens "
        "computed for "
        f"{REQUESTS * (PROMPT + REPLY - 1)} needed"
    )
