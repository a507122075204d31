"""Reads back everything in a state folder, through the socket."""


def read_conversations(daemon, names):
    with daemon.connect() as client:
        listed = client.conversations()
        return {
            name: _in_order(client.conversation(name).history()) for name in names if name in listed
        }


def repeat(daemon, request):
    """Send a turn or a fork again. The daemon must answer from the store, and change nothing."""
    with daemon.raw() as raw:
        raw.send(id=1, **request)
        answers = raw.read_until("finished" if request["type"] == "turn" else "done")
    return {answer["type"]: _in_order(answer) for answer in answers}


def run_controller(daemon, controller):
    """Run a controller by its id alone. It forces every token, so any build gives this reply."""
    with daemon.connect() as client:
        result = client.generate("hello", controller=controller, controller_arg="word").result()
    return {
        "texts": _in_order([branch.text for branch in result.branches]),
        "log": result.branches[0].log,
        "storage": {name: value.decode() for name, value in result.storage.items()},
    }


def _in_order(value):
    """Spell out lists so that a comparison sees their order and length, and allows new fields."""
    if isinstance(value, dict):
        return {str(key): _in_order(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if not any(isinstance(item, dict) for item in value):
        return repr(value)
    return {"length": len(value)} | _in_order(dict(enumerate(value)))
