"""Compares what a release offered with what is offered now, under the rule "only add"."""

_LABELS = {"type", "object", "role", "code", "status", "finish_reason", "stop_reason"}
_LABELS |= {"done_reason", "reason"}
_MIXED_LISTS = {"content", "output", "tools"}
_KEYED_BY_TEXT = "top_logprobs[]"  # in OpenAI's older completions, from a token's text to a number


def losses(then, now, path=()):
    """Return a sentence for each thing in `then` that `now` has lost or changed.

    A dictionary may gain keys, and a list may gain items. None only says that its key exists.
    There are two exceptions: the list `required` may only shrink, and the list `gives`, of the
    types that a caller must handle, may gain only quoted values.
    """
    name = " > ".join(map(str, path))
    if isinstance(then, dict) and isinstance(now, dict):
        found = []
        for key, value in then.items():
            if key in now:
                found += losses(value, now[key], (*path, key))
            else:
                found.append(f"{name} > {key} is gone".removeprefix(" > "))
        return found
    if isinstance(then, list) and isinstance(now, list):
        added = [item for item in now if item not in then]
        if path[-1] == "required":
            return [f"{name} now includes {item}" for item in added]
        found = [f"{name} has lost {item}" for item in then if item not in now]
        if path[-1] == "gives":
            found += [f"{name} now includes {item}" for item in added if item[0] != "'"]
        return found
    return [] if then in (None, now) else [f"{name} was {then!r} and is now {now!r}"]


def assert_kept(then, now):
    __tracebackhide__ = True
    found = losses(then, now)
    assert not found, "\n".join(found)


def shape(values):
    """Map each path in these JSON or msgpack values to the types that were seen there.

    A field that names a kind, such as `finish_reason`, gives its values instead. In a list that
    mixes kinds, each `type` has paths of its own.
    """
    seen = {}

    def visit(value, path):
        field = path.rpartition(".")[2]
        is_label = isinstance(value, str) and field in _LABELS
        kind = "null" if value is None else repr(value) if is_label else type(value).__name__
        seen.setdefault(path, set()).add(kind)
        if isinstance(value, list):
            for item in value:
                is_mixed = field in _MIXED_LISTS and isinstance(item, dict)
                visit(item, f"{path}[{item.get('type', '') if is_mixed else ''}]")
        elif isinstance(value, dict):
            keyed_by_text = path.endswith(_KEYED_BY_TEXT) and "token" not in value
            for key, item in value.items():
                name = "*" if keyed_by_text or isinstance(key, int) else key
                visit(item, f"{path}.{name}".removeprefix("."))

    for value in values:
        visit(value, "")
    return {path: " | ".join(sorted(kinds)) for path, kinds in sorted(seen.items()) if path}


def condensed(full):
    """Return a shape for the record, without what its other paths imply.

    A field that was always null may be filled later, so only its presence is kept.
    """

    def is_implied(path, kinds):
        inner = (f"{path}.", f"{path}[")
        return kinds in ("dict", "list") and any(other.startswith(inner) for other in full)

    return {
        path: None if kinds == "null" else kinds
        for path, kinds in full.items()
        if not is_implied(path, kinds)
    }
