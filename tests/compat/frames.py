"""Replays recorded frames on a daemon's socket, and describes the answers."""

import base64
from collections import defaultdict

import msgpack

from tests.compat.comparison import shape

_FOLLOW_UPS = ("cancel", "release_rows")  # they are about an open stream, and have no answer
_NOT_LAST = ("started", "logits_ring", "chunk")


class Frame(dict):
    """A frame's fields, and in `body`, the very bytes that were sent for them."""

    def __init__(self, body):
        super().__init__(msgpack.unpackb(body, strict_map_key=False))
        self.body = body


def read_frames(path):
    lines = path.read_text("utf-8").splitlines()
    return [Frame(base64.b64decode(line)) for line in lines if not line.startswith("#")]


def replay(daemon, frames):
    """Return how each request ended, and the shape of the answers to each type of request."""
    endings, by_request = {}, defaultdict(list)
    starts = [index for index, fields in enumerate(frames) if fields["type"] == "hello"]
    tickets = dict.fromkeys(fields["id"] for fields in frames if "resume" in fields)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        with daemon.raw(greet=False) as raw:
            requests = _Connection(raw, tickets).replay(frames[start:end])
        for request, answers in requests:
            kind = request["type"] + (" with resume" if "resume" in request else "")
            by_request[kind] += map(_by_type, answers)
            if answers[-1]["type"] not in ("welcome", *_NOT_LAST):
                endings[f"{kind} {request.get('id', 'without an id')}"] = answers[-1]
    return endings, {kind: shape(answers) for kind, answers in by_request.items()}


def spell_ending(answer):
    return " ".join(answer[key] for key in ("type", "code") if key in answer)


def _by_type(answer):
    """A reply may be cut into chunks anywhere, so its last chunk is described with the others."""
    if "last" in answer:
        return {answer["type"]: answer | {"last": {}}, "chunk": answer["last"]}
    return {answer["type"]: answer}


class _Connection:
    """Sends each frame once the answers that the client had waited for have come.

    `tickets` has a key for each stream that is left open here, to be resumed on a later connection.
    """

    def __init__(self, raw, tickets):
        self._raw, self._tickets = raw, tickets
        self._answers = defaultdict(list)
        self._tokens_before = {}  # that a resumed stream had already

    def replay(self, frames):
        requests, left_open = [], {key for key, ticket in self._tickets.items() if not ticket}
        for index, fields in enumerate(frames):
            key = fields.get("id")
            if fields["type"] in _FOLLOW_UPS:
                self._read(key, tokens=fields.get("count", 1))
            else:
                self._answers[key] = []
                self._tokens_before[key] = len(fields.get("resume", {}).get("reply", ()))
                requests.append((fields, self._answers[key]))
            body = self._for_this_build(fields)
            self._raw.socket.sendall(len(body).to_bytes(4, "big") + body)
            if key is None or all(each.get("id") != key for each in frames[index + 1 :]):
                self._read(key, tokens=1 if key in left_open else None)
        return requests

    def _for_this_build(self, fields):
        """Give a resume the fingerprint of this build, since a daemon refuses any other."""
        if "resume" not in fields:
            return fields.body
        tickets = fields["resume"]["ticket"], self._tickets[fields["id"]]
        return fields.body.replace(*(msgpack.packb(each["fingerprint"]) for each in tickets))

    def _read(self, key, tokens=None):
        """Read until that request has ended, or has so many tokens."""
        answers = self._answers[key]
        while not (answers and answers[-1]["type"] not in _NOT_LAST):
            received = sum(len(answer.get("tokens", ())) for answer in answers)
            if tokens and self._tokens_before[key] + received >= tokens:
                return
            answer = self._raw.read()
            assert answer, f"the daemon closed the connection after {self._answers[None]}"
            self._answers[answer.get("id")].append(answer)
            if answer["type"] == "started" and answer["id"] in self._tickets:
                self._tickets[answer["id"]] = answer["ticket"]
