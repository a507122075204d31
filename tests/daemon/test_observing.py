import json
import signal
import socket

from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemons import ANY_PORT, ENDLESS, until

SECRET = "xyzzy"


def test_metrics_and_the_trace_tell_what_happened_and_nothing_that_was_said(daemons, tmp_path):
    daemon = daemons.start(
        http=ANY_PORT, trace=tmp_path / "trace.json", lanes=1, log_level="debug", speculate="off"
    )
    with daemon.connect() as client:
        with client.generate(f"{SECRET} " * 9, priority="background", **ENDLESS) as agent:
            next(agent)
            chat = client.generate(
                f"{SECRET} " * 9, priority="interactive", max_tokens=5, ignore_eos=True
            ).result()
        agent.result()
        daemon.http("/v1/completions", {"prompt": SECRET, "top_k": SECRET, "novel": SECRET})
        with socket.create_connection(
            ("127.0.0.1", int(daemon.url.rpartition(":")[2]))
        ) as malformed:
            malformed.sendall(f"{SECRET} {SECRET}\r\n\r\n".encode())
            assert b"400" in malformed.recv(100)
        daemon.signal_worker()
        status = until(lambda: (s := client.status()).ready and s.workers[0].restarts and s)
    text = daemon.http("/metrics")[2]
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait() == 0

    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]
    value = {
        (sample.name.removeprefix("laneway_"), *sample.labels.values()): sample.value
        for sample in samples
    }
    wanted = {
        ("first_token_seconds_count", "interactive"): 1,
        ("token_gap_seconds_count", "interactive"): 4,
        ("queue_seconds_count", "background"): 1,
        ("requests_total", "cancelled"): 1,
        ("requests_total", "length"): 1,
        ("preemptions_total",): 1,
        ("cached_tokens_total",): chat.usage.prompt_tokens - 1,
        ("cache_hits_total",): 1,
        ("generated_tokens_total",): status.totals.generated_tokens,
        ("worker_restarts_total", status.model, "0"): 1,
        ("ring_errors_total",): 0,
        ("lanes", "background"): 0,
        ("kv_tokens", status.model, "0"): 8192,
    }
    assert {key: value[key] for key in wanted} == wanted
    assert value["yields_total",] == value["yield_delay_seconds_count",] >= 1
    assert value["worker_cpu_seconds_total", status.model, "0"] > 0
    assert value["worker_memory_bytes", status.model, "0"] > 0

    trace = (tmp_path / "trace.json").read_text()
    events = json.loads(trace)
    assert {e["name"] for e in events if e["ph"] != "M"} == {
        "load",
        "prefill",
        "decode",
        "yield",
        "cancel",
    }
    assert sum(e["args"].get("tokens", 0) for e in events) == status.totals.computed_tokens
    assert all(e["dur"] > 0 for e in events if e["ph"] == "X")
    assert SECRET not in daemon.log + text + trace
