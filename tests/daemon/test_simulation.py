"""Random arrivals, cancels, slow readers, pool pressure, reads from disk and worker deaths."""

import random

from laneway_abi.processes.plans import StateCost
from laneway_daemon.scheduler import checkpoints
from tests.support.simulation import POISON, STATE_COSTS, World


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--simulations")))


def arrive(world, openings):
    rng, context = world.rng, world.context
    earlier = rng.choice([*openings, *(r.prompt + r.reply for r in world.requests.values())])
    prompt = earlier[: rng.choice([0, rng.randrange(200), 200])] + world.words(
        rng.choice([0, 1, 9, 90])
    )
    prompt = [token for token in prompt if token != POISON][: context - 1] or [1]
    max_tokens, extras = min(rng.choice([1, 5, 30, 300]), context - len(prompt)), {}
    if (luck := rng.random()) < 0.04:
        prompt[rng.randrange(len(prompt))] = POISON
    elif luck < 0.14 and len(prompt) > 1:
        max_tokens, extras = rng.choice([0, max_tokens]), {"score_from": 1}
    elif luck < 0.3:
        extras = {"logits_slots": rng.choice([1, 4])}
    priority = rng.choice(["interactive", "normal", "background"])
    world.submit(
        prompt,
        max_tokens,
        priority,
        client=rng.randrange(3),
        domain=rng.randrange(2),
        eos=rng.random() < 0.7,
        **extras,
    )


def test_every_request_ends_once_with_the_tokens_that_it_gets_alone(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(checkpoints, "NEAR_TOKENS", pick([40, 256]))
    state = pick(["paged", "paged", "copied", "sliding", "recurrent", *STATE_COSTS])
    world = World(
        seed,
        workers=pick([1, 1, 2, 3]),
        lanes=pick([1, 2, 4, 8]),
        pages=pick([3, 12, 40, 300]) + STATE_COSTS.get(state, StateCost()).running(3),
        page_tokens=pick([4, 16]),
        chunk=pick([3, 32, 256]),
        kept=pick([2, 16]),
        token_s=pick([0.0005, 0.2]),
        speculate=pick([False, True]),
        state=state,
        has_disk=state in ("paged", *STATE_COSTS) and seed % 2,
    )
    rng, openings, death_rate = world.rng, [world.words(150) for _ in range(2)], pick([0, 0.01])
    world.drop_rate = 0.05
    world.context = min(world.workers[0].engine.info.longest, 300)

    def disturb():
        while len(world.requests) < 30 and rng.random() < 0.15:
            arrive(world, openings)
            world.audit_prefix_caches()
        if world.live:
            job, luck = rng.choice(list(world.live)), rng.random()
            if luck < 0.004:
                world.end(job, "cancelled")
            elif luck < (0.2 if job.paused else 0.02):
                job.paused = not job.paused
                world.wake(job)
            elif luck < 0.6 and job.logits_slots:
                world.read_rows(job)
        worker = rng.choice(world.workers)
        if rng.random() < 0.005:
            worker.scheduler.shed(world.now_s - rng.choice([0, 1]), rng.choice([0, 0.5]))
        if rng.random() < death_rate and not any(job.solo_deaths > 1 for job in world.live):
            worker.kill()  # never the third solo death in a row, which rightly fails a request
        return len(world.requests) == 30 and not world.live

    world.run(until=disturb)
    world.check()
