"""What a grammar and a controller cost: one stream's speed under each, beside a plain one's."""

import statistics

from tests.support.guests import built
from tests.support.schemas import SCHEMAS

ROUNDS, TOKENS = 60, 64
SAMPLED = {"temperature": 0.8, "top_k": 40}


def _rate(result, sampled_tokens):
    return (sampled_tokens - 1) / result.usage.decode_ms * 1000


def _report(name, plain, hooked):
    ratio = statistics.median(s / p for p, s in zip(plain, hooked, strict=True))
    print(
        f"{name}: {statistics.median(hooked):.0f} sampled tokens a second, and "
        f"{statistics.median(plain):.0f} without; {ratio:.1%} of the plain speed"
    )


def controller(daemons):
    plain, hooked = [], []
    with daemons.start(allow_controllers=True, speculate="off").connect() as client:
        under = {"controller": client.upload_controller(built("everything"))}
        for seed in range(ROUNDS):
            options = {"max_tokens": TOKENS, "seed": seed, **SAMPLED}
            alone = client.generate("Once upon a time", ignore_eos=True, **options).result()
            result = client.generate(
                "Once upon a time", controller_arg="endless", **under, **options
            ).result()
            assert result.tokens == alone.tokens[: len(result.tokens)]
            plain.append(_rate(alone, TOKENS))
            hooked.append(_rate(result, TOKENS))
    _report("A controller that allows every token", plain, hooked)


def grammar(daemons):
    """A step draws one token, so the trace's steps count the sampled ones and no forced one."""
    daemon = daemons.prepare(speculate="off")
    trace = daemon.folder / "trace.json"
    plain, hooked = [], []

    def steps():
        client.status()
        return trace.read_text().count('"decode"')

    with daemon.launch(trace=trace).wait_ready().connect() as client:
        for seed, schema in enumerate([*SCHEMAS.values()] * 6):
            chat = [{"role": "user", "content": "Make up an example, as JSON."}]
            options = {"max_tokens": 2 * TOKENS, "seed": seed, **SAMPLED}
            client.chat(chat, max_tokens=1).result()  # so that no step is a prefill
            before = steps()
            result = client.chat(chat, json_schema=schema, **options).result()
            if (drawn := steps() - before) > 8:
                options["max_tokens"] = drawn
                hooked.append(_rate(result, drawn))
                plain.append(_rate(client.chat(chat, ignore_eos=True, **options).result(), drawn))
    _report(f"JSON Schemas, in {len(plain)} replies", plain, hooked)
