"""Sends a release's HTTP requests, and describes the answers and the metrics."""

import json
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from tests.compat.comparison import shape

_HEADERS = ("Allow", "WWW-Authenticate", "Retry-After", "Access-Control-Allow-Origin")


def describe_case(daemon, route, headers, bodies):
    """Return what the answers to all of a case's bodies have, and the text of any refusals."""
    statuses, kinds, names, values, refusals = set(), set(), set(), [], []
    for body in bodies:
        response, text = _send(daemon, route, headers, body)
        kind = response.headers.get_content_type()
        statuses.add(str(response.status))
        kinds.add(kind)
        names.update(name for name in _HEADERS if name in response.headers)
        values += _values(kind, text)
        refusals += [text] if response.status >= 400 else []
    described = {
        "status": " | ".join(sorted(statuses)),
        "content": " | ".join(sorted(kinds)),
        "headers": sorted(names),
        "body": shape(values),
    }
    return described, refusals


def describe_metrics(daemon, headers):
    """Map each series to its type and labels. A request goes first, so that each has a sample."""
    with daemon.connect() as client:
        client.generate("hello", max_tokens=2).result()
    _, text = _send(daemon, "GET /metrics", headers, None)
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if not sample.name.endswith("_created")  # the library's own, and not documented
    }


def _send(daemon, route, headers, body):
    method, path = route.split()
    with closing(HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        is_feed = path == "/timeline" and response.status == 200
        content = _watch(daemon, response) if is_feed else response.read()
    return response, content.decode()


def _watch(daemon, feed):
    """Read the endless feed over one request's whole life, which is told before a later one is."""
    held = {"logits": True, "ignore_eos": True, "max_tokens": 100, "priority": "background"}
    content, priorities = b"", []
    with daemon.connect() as client:
        client.generate("hello", max_tokens=4, ignore_eos=True).result()
        with client.generate("hello", **held) as stream:
            while "background" not in priorities:
                line = feed.readline()
                assert line, "the feed ended"
                content += line
                if line.startswith(b"data: "):
                    priorities = [each["priority"] for each in json.loads(line[6:])["requests"]]
        stream.result()
    return content


def _values(kind, text):
    if kind == "application/json":
        return [json.loads(text)]
    if kind == "application/x-ndjson":
        return [json.loads(line) for line in text.split("\n") if line]
    if kind == "text/event-stream":
        return [_event(lines) for lines in text.split("\n\n") if "data: " in lines]
    return []


def _event(lines):
    """Return an event's data, under its name if it has one."""
    fields = dict(line.split(": ", 1) for line in lines.strip().split("\n"))
    data = {"[DONE]": ""} if fields["data"] == "[DONE]" else json.loads(fields["data"])
    return {fields["event"]: data} if "event" in fields else data
