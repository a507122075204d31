"""A controller that misbehaves fails alone, and a module that is not one is refused."""

import hashlib
import os

import pytest

import laneway
from tests.support.daemons import children_of, until
from tests.support.guests import DRAW, built, do, edit, splice, tiny_guest

pytestmark = pytest.mark.controllers

FOR_EVER = "(loop $again {} (br $again))"
RETURN = "(call $result @text)"
# With logits, a lane runs only a little ahead of its reader, so it outlasts the guest.
NEIGHBOUR = {"seed": 1, "temperature": 1, "max_tokens": 16, "ignore_eos": True, "logits": True}


def returning(*branches):
    return {"step": RETURN, "text": {"branches": branches}}


BAD_GUESTS = {
    "took more than 275 ms over one step": {"step": FOR_EVER.format("")},
    "took more than 1000 ms to start": {"step": "", "init": FOR_EVER.format("")},
    "memory is at the limit of 64 MiB": {
        "step": FOR_EVER.format("(drop (memory.grow (i32.const 16)))")
    },
    "call stack exhausted": {"step": "(call $step (i32.const 0))"},
    "unreachable.*, in step": {"step": "unreachable"},
    "16 bytes at address 4,294,967,288": {"step": "(call $result (i32.const -8) (i32.const 16))"},
    "4,294,967,295 bytes at address 0": {
        "step": "(drop (call $tokenize (i32.const 0) (i32.const -1)))"
    },
    "6,144 bytes at address 131,000": {"step": "(drop (call $mask (i32.const 131000)))"},
    "at address 100,000": {
        "step": "(drop (call $read (i32.const 100) (i32.const 100000) (i32.const 99999)))"
    },
    "at address 4,294,967,295": {
        "step": "(drop (call $write (i32.const 1) (i32.const -1) (i32.const 1) (i32.const 0)))"
    },
    "read blob 20": {"step": "(drop (call $read (i32.const 20) (i32.const 0) (i32.const 0)))"},
    "without a result": {"step": ""},
    "not the JSON.*truncated": {"step": RETURN, "text": b'{"branches": ['},
    "not the JSON.*malformed": {"step": RETURN, "text": b"\xff"},
    "not the JSON.*splices": returning({"sample_mask": None}),
    "not the JSON.*temperature": returning(edit() | {"temperature": -1}),
    "needs one splice": returning({"splices": [splice(when=[1])]}),
    "sample_mask 0 was not obtained": returning(DRAW),
    "allows no token": returning(DRAW)
    | {"step": f"(drop (call $mask (i32.const 65536))) {RETURN}"},
    "token 49152 is outside": returning(edit(0, [49152])),
    "took back 9 tokens, of 1": returning(edit(9)),
    "forked past 16 branches": returning(edit(), edit()),
    "did nothing for 50 steps": returning(edit()),
    "more than 2,000 steps": returning(edit(1, [40])),
    "malformed storage command": {"step": "(drop (call $store @text))", "text": {"ReadVar": {}}},
    "stored more than 1,048,576": {
        "step": FOR_EVER.format("(drop (call $store @text))"),
        "text": {"WriteVar": {"name": "x", "value": "00" * 30000, "op": "Append"}},
    },
    "more than 256 masks": {"step": FOR_EVER.format("(drop (call $mask (i32.const 0)))")},
    "tokenized more than": {
        "step": FOR_EVER.format("(drop (call $tokenize @text))"),
        "text": b"a b " * 20000,
    },
    "exited with status 0": {"step": "(call $exit (i32.const 0))"},
    "cannot be instantiated": {"step": "", "fields": "(table 100001 funcref)"},
}


@pytest.mark.parametrize("cause", BAD_GUESTS)
def test_a_bad_guest_fails_alone(client, cause):
    wanted = client.generate("The sea", **NEIGHBOUR).result().tokens
    everything, bad = map(
        client.upload_controller, [built("everything"), tiny_guest(**BAD_GUESTS[cause])]
    )
    plain = client.generate("The sea", **NEIGHBOUR)
    next(plain)
    failing = client.generate("a", controller=bad)
    controlled = client.generate(
        "The sea",
        controller=everything,
        controller_arg="endless",
        seed=1,
        temperature=1,
        max_tokens=16,
    )
    with pytest.raises(laneway.ControllerFailed, match=cause):
        failing.result()
    assert plain.result().tokens == controlled.result().tokens == wanted
    assert client.status().workers[0].restarts == 0


def test_a_failure_comes_after_what_was_made_and_with_its_log(script):
    stream = script(do(edit(0, [40]), edit()), "able fork", "oops")
    deltas = []
    with pytest.raises(laneway.ControllerFailed, match=r"its log:\n1\noops$"):
        deltas.extend(stream)
    assert [(d.branch, d.tokens, d.log) for d in deltas] == [
        (1, [], ""),
        (0, [40], ""),
        (0, [], "1\noops\n"),
    ]


def test_the_idle_limit_holds_in_the_step_in_which_a_branch_ends(script):
    lines = [do(edit(), edit()), *[do(edit())] * 49, "end 0", do(edit())]
    with pytest.raises(laneway.ControllerFailed, match="in branch 1: it did nothing for 50 steps"):
        script(*lines).result()


def test_forced_tokens_count_as_steps(script):
    """Or they could keep the daemon's loop busy for hours."""
    stream, deltas = script(*[do(edit(0, [40] * 900)), do(edit(900))] * 9), []
    with pytest.raises(laneway.ControllerFailed, match="more than 2,000 steps"):
        deltas.extend(stream)
    assert sum(len(delta.tokens) for delta in deltas) == 2700


def test_a_draw_needs_a_token_before_it_and_a_prompt_must_fit(script):
    with pytest.raises(laneway.ControllerFailed, match="no token before it"):
        script("prompt []", do(DRAW)).result()
    with pytest.raises(laneway.ControllerFailed, match="9000 tokens, and the context holds 8192"):
        script(f"prompt [{'5,' * 8999}5]").result()


def test_cancelling_ends_every_branch_and_leaves_nothing(real_daemon, client, script):
    script("all").result()
    (spawner,) = (p for p, m in children_of(real_daemon.process.pid).items() if "controllers" in m)
    descriptors = len(os.listdir(f"/proc/{real_daemon.process.pid}/fd"))  # noqa: PTH208
    stream = script(do(edit(), edit()), *[do(DRAW)] * 900)
    while next(stream).tokens == []:
        pass
    stream.cancel()
    result = stream.result()
    assert [result.finish_reason, *(b.finish_reason for b in result.branches)] == ["cancelled"] * 3
    until(lambda: not children_of(spawner) and not client.status().lanes)
    assert len(os.listdir(f"/proc/{real_daemon.process.pid}/fd")) <= descriptors  # noqa: PTH208


def test_a_module_that_is_no_controller_is_refused_and_not_kept(real_daemon, client):
    from wasmtime import wat2wasm

    old = '(module (import "env" "aici_host_return_logit_bias" (func (param i32))))'
    for wasm, cause in [
        (b"", "not a binary WebAssembly"),
        (b"(module)", "not a binary WebAssembly"),
        (built("pick")[:500], "end-of-file"),
        (wat2wasm("(module)"), "does not export its memory"),
        (wat2wasm('(module (memory (export "memory") 1))'), "a function aici_init of type"),
        (wat2wasm(old), "AICI 0.1 or older"),
        (tiny_guest("", fields='(import "env" "system" (func))'), "env::system"),
        (tiny_guest("", fields="(memory 1)"), "multiple memories"),
        (bytes(32 * 2**20 + 1), "--controller-size"),
        ("pick.wasm", "the module's bytes"),
    ]:
        with pytest.raises(laneway.InvalidRequest, match=cause):
            client.upload_controller(wasm)
    assert not list(real_daemon.state_dir.rglob(f"{hashlib.sha256(b'').hexdigest()}*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"controller": "0" * 64}, "upload it"),
        ({"controller": "../x"}, "controller: Expected"),
        ({"controller": None, "controller_arg": 1}, "no controller"),
        ({"controller_arg": {None: 1}}, "controller_arg"),
        ({"regex": "a"}, "'regex' is not supported under a controller"),
        ({"logprobs": 0}, "'logprobs' is not supported under a controller"),
    ],
)
def test_a_request_that_cannot_have_its_controller_is_refused(client, options, cause):
    options = {"controller": client.upload_controller(built("everything"))} | options
    with pytest.raises((laneway.InvalidRequest, laneway.Unsupported), match=cause):
        client.generate("a", **options).result()


def test_large_modules_come_in_pieces_and_the_oldest_give_way(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, allow_controllers=True, controller_disk=11)
    padding = b"\0\x80\x80\xc0\x02\1"  # a custom section of 5 MiB, with a name of one byte
    with daemon.connect() as client:
        ids = [
            client.upload_controller(built("everything") + padding + name * (5 * 2**20 - 1))
            for name in (b"a", b"b", b"c")
        ]
        assert {path.stem for path in daemon.state_dir.rglob("*.wasm")} == set(ids[1:])
        assert client.generate("a", controller=ids[1], max_tokens=2).result().tokens


def test_the_operator_decides_whether_and_how_long(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model)
    with daemon.connect() as client:
        with pytest.raises(laneway.Unsupported, match="--allow-controllers"):
            client.upload_controller(built("pick"))
        with pytest.raises(laneway.Unsupported, match="--allow-controllers"):
            client.generate("a", controller="0" * 64).result()
    daemon = daemons.start(
        model=tiny_model, allow_controllers=True, controller_compile_timeout=0.001
    )
    with daemon.connect() as client, pytest.raises(laneway.InvalidRequest, match="did not compile"):
        client.upload_controller(built("pick"))
