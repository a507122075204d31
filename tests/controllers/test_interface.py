"""The host interface, as a guest meets it."""

import json
import random
import struct

import pytest

import laneway
from laneway_engine.controllers.trie import Trie, build_trie
from tests.support.guests import DRAW, built, do, edit, splice, tiny_guest

pytestmark = pytest.mark.controllers

GREEDY = {"temperature": 0}
EOS = 2


def logged(stream, branch=0):
    return [json.loads(line) for line in stream.result().branches[branch].log.splitlines()]


def change(backtrack=0, tokens=(), sampled=None, group=(0,)):
    return {"backtrack": backtrack, "tokens": [*tokens], "sampled": sampled, "fork_group": [*group]}


def test_the_trie_is_laid_out_as_aici_has_it():
    blob = build_trie([b"", b"a", b"b", b"ab"], 0)
    assert struct.unpack("<19I4s", blob) == (
        *(0x558B6FD3, 28, 32, 16, 4, 4, 0),
        *(0xFFFFFFFF, 0x400, 0x161, 0x201, 0x362, 0x102, 0x262, 0x101),
        *(0, 1, 0x401, 0x802),
        b"abab",
    )


def test_a_scan_by_pop_counts_finds_every_token_and_the_last_of_equals():
    rng = random.Random(0)
    pieces = [bytes(rng.choices(b"ab\0\xff", k=rng.randrange(7))) for _ in range(500)]
    blob = build_trie(pieces, 0)
    nodes = list(struct.iter_unpack("<2I", blob[28 : 28 + struct.unpack_from("<I", blob, 8)[0]]))
    found, stack = {}, b""
    for first, second in nodes[1:]:
        stack += bytes([first & 0xFF])
        if first >> 8 != 0xFFFFFF:
            found[stack] = first >> 8
        if second >> 8 == 1:
            stack = stack[: -(second & 0xFF)]
    assert found == {piece: token for token, piece in enumerate(pieces) if piece}
    assert Trie(build_trie([b"a", b"abc", b"b"], 0)).tokenize_greedily(b"abxabc") == [0, 2, 1]


@pytest.mark.parametrize(
    ("splices", "told", "reply"),
    [
        ([], change(0, [50], 50), [30, 31, 50]),
        ([splice(0, [7], when=[51])], change(0, [50], 50), [30, 31, 50]),
        ([splice(0, [40], when=[50]), splice(1)], change(0, [50, 40], 50), [30, 31, 50, 40]),
        ([splice(1, [40])], change(0, [40], 50), [30, 31, 40]),
        ([splice(2, [40, 41])], change(1, [40, 41], 50), [30, 40, 41]),
        ([splice(4)], change(3, [], 50), []),
    ],
)
def test_a_splice_on_a_drawn_token(client, script, splices, told, reply):
    prompt = client.tokenize("Once upon a time")
    lines = ["show", do(edit(0, [30, 31])), "show", "only [50]", do(DRAW | {"splices": splices})]
    stream = script(*lines, "show", "all", *[do(DRAW)] * 4, **GREEDY)
    assert logged(stream) == [change(), change(0, [30, 31]), told]
    sequence = [*prompt, 30, 31][: len(prompt) + 2 - told["backtrack"]] + told["tokens"]
    after = client.generate(sequence, max_tokens=4, ignore_eos=True, **GREEDY).result().tokens
    assert stream.result().tokens == reply + after


def test_the_returned_prompt_is_the_one_that_is_used(client, script):
    other = client.tokenize("The capital of France is")
    result = script(f"prompt {other}".replace(", ", ","), *[do(DRAW)] * 3, **GREEDY).result()
    assert result.tokens == client.generate(other, max_tokens=3, **GREEDY).result().tokens
    assert (result.usage.prompt_tokens, result.finish_reason) == (len(other), "eos")
    assert script("prompt []", do(edit(0, other)), do(DRAW), **GREEDY).result().tokens == [
        *other,
        result.tokens[0],
    ]


def test_a_draw_after_a_backtrack_is_a_new_one(script):
    deltas = list(script(*[do(DRAW), do(edit(1))] * 8, temperature=5, seed=0))
    assert len({delta.tokens[0] for delta in deltas if delta.tokens}) > 4


@pytest.mark.parametrize(
    "options",
    [{"temperature": 50}, {"samplers": [{"type": "temperature", "t": 50}]}, {"samplers": []}],
)
def test_a_temperature_lasts(client, script, options):
    result = script(do(DRAW | GREEDY), *[do(DRAW)] * 7, **options).result()
    assert result.text == client.generate("Once upon a time", max_tokens=8, **GREEDY).result().text


def test_the_end_of_turn_reaches_the_guest_and_the_reply_only_if_more_follows(script):
    lines = [f"only [{EOS}]", do(DRAW), "show"]
    assert logged(ended := script(*lines)) == [change(0, [EOS], EOS)]
    assert ended.result().tokens == []
    assert script(*lines, do(edit(0, [40]))).result().tokens == [EOS, 40]


def test_backtracking_mends_split_characters_and_held_text(client, script):
    half, *rest = client.tokenize("\N{OTTER}")
    lines = [do(edit(0, [half, *rest])), do(edit(len(rest))), do(edit(0, rest))]
    assert script(*lines).result().text == "\N{OTTER}"
    red, fox, hen = client.tokenize(" red fox hen")
    lines = [do(edit(0, [red, hen])), do(edit(1, [fox, hen]))]
    result = script(do(edit(0, [hen])), *lines, stop="red fox").result()
    assert (result.text, result.finish_reason) == (" hen ", "stop_string")


def test_forced_tokens_stop_at_the_limit(script):
    result = script(do(edit(0, range(30, 40))), do(DRAW), max_tokens=3).result()
    assert (result.tokens, result.finish_reason) == ([30, 31, 32], "length")


def test_each_branch_carries_out_its_own_part_on_shared_kv(client, script):
    prompt = client.tokenize("A long and unusual opening, " * 40)
    before = client.status().totals
    lines = [do(edit(0, [30])), do(edit(), edit(0, [41]), edit(1, [42])), "show", *[do(DRAW)] * 3]
    stream = script(*lines, prompt=prompt, **GREEDY)
    branches, after = stream.result().branches, client.status().totals
    assert after.computed_tokens - before.computed_tokens < len(prompt) + 32
    assert after.requests - before.requests == 1
    told = [
        change(0, [], group=[0, 1, 2]),
        change(0, [41], group=[0, 1, 2]),
        change(1, [42], group=[0, 1, 2]),
    ]
    for branch, start in zip(branches, [[30], [30, 41], [42]], strict=True):
        assert logged(stream, branch.number) == [told[branch.number]]
        alone = client.generate(prompt + start, max_tokens=3, ignore_eos=True, **GREEDY)
        assert branch.tokens == start + alone.result().tokens


def test_a_fork_copies_hidden_globals_tables_and_grown_memory(client):
    fields = """
      (type $t (func (result i32)))
      (func $one (result i32) (i32.const 1)) (func $two (result i32) (i32.const 2))
      (table 2 funcref) (elem (i32.const 0) $one $two)
      (global $forked (mut i32) (i32.const 0))
      (global $wide (mut v128) (v128.const i32x4 0 0 0 0))
      (global $chosen (mut funcref) (ref.null func))
      (func $begin (drop (call $store @count))) (start $begin)"""
    step = """(if (global.get $forked)
      (then
        (table.set (i32.const 1) (global.get $chosen))
        (if (i32.ne (i32.const 15) (i32.add
              (i32.add (i32x4.extract_lane 3 (global.get $wide)) (i32.load (i32.const 140000)))
              (i32.add (call_indirect (type $t) (i32.const 0))
                       (call_indirect (type $t) (i32.const 1)))))
          (then unreachable))
        (call $result @end))
      (else
        (global.set $forked (i32.const 1))
        (global.set $wide (v128.const i32x4 0 0 0 4))
        (global.set $chosen (ref.func $one))
        (table.copy (i32.const 0) (i32.const 1) (i32.const 1))
        (drop (memory.grow (i32.const 1)))
        (i32.store (i32.const 140000) (i32.const 8))
        (call $result @fork)))"""
    count = {"WriteVar": {"name": "starts", "value": "2b", "op": "Append"}}
    wasm = tiny_guest(
        step, fields=fields, count=count, end={"branches": []}, fork={"branches": [edit()] * 2}
    )
    result = client.generate("a", controller=client.upload_controller(wasm)).result()
    assert [branch.finish_reason for branch in result.branches] == ["eos", "eos"]
    assert result.storage == {"starts": b"+"}


def test_storage_keeps_versions_and_branches_take_turns(script):
    def write(value, op="Set", version=None):
        fields = {"name": "x", "value": value, "op": op, "when_version_is": version}
        return f"store {json.dumps({'WriteVar': fields})}"

    read = 'store {"ReadVar": {"name": "x"}}'
    lines = [read, write("00", version=0), write("6A", "Append"), write("6b", version=7)]
    lines += [write("6869", version=1), read, do(edit(), edit(), edit()), write("21", "Append")]
    stream = script(*lines)
    assert logged(stream) == [
        {"VariableMissing": {}},
        {"VariableMissing": {}},
        {"WriteVar": {"version": 1}},
        {"ReadVar": {"version": 1, "value": "6a"}},
        {"WriteVar": {"version": 2}},
        {"ReadVar": {"version": 2, "value": "6869"}},
        {"WriteVar": {"version": 3}},
    ]
    assert logged(stream, 2) == [{"WriteVar": {"version": 5}}]
    assert stream.result().storage == {"x": b"hi!!!"}


def test_tokenizing_adds_nothing_and_knows_special_tokens(client, script, daemons, tiny_model):
    assert logged(script("tokenize Hi<|im_end|> you")) == [
        [*client.tokenize("Hi"), EOS, *client.tokenize(" you")]
    ]
    arg, controller = b"tokenize a\xf0\x9f", client.upload_controller(built("script"))
    (tokens,) = logged(client.generate("a", controller=controller, controller_arg=arg))
    assert script(do(edit(0, tokens))).result().text == "a\N{REPLACEMENT CHARACTER}"
    with daemons.start(model=tiny_model, allow_controllers=True).connect() as spaced:
        (tokens,) = logged(script("tokenize hello</s>hello there", on=spaced))
        assert tokens.count(EOS) == 1
        assert script(do(edit(0, tokens)), on=spaced).result().text == "hellohello there"


def test_capabilities_a_still_clock_and_no_files(script):
    names = ["fork", "ff_tokens", "backtrack", "forks"]
    assert logged(script(*(f"able {n}" for n in names), "clock", "outside")) == [
        1,
        1,
        1,
        0,
        0,
        [0, 8],
    ]


def test_the_log_keeps_its_newest_lines(script):
    log = script("chatter 2000").result().branches[0].log
    assert 48 * 1024 <= len(log) <= 64 * 1024
    assert log.endswith(f"{1998:099}\n{1999:099}\n")


@pytest.mark.parametrize(
    ("argument", "seen"), [(None, "null"), ({"a": [1]}, '{"a":[1]}'), ("é", "é")]
)
def test_an_argument_that_is_not_a_string_is_json(client, argument, seen):
    controller = client.upload_controller(built("script"))
    with pytest.raises(laneway.ControllerFailed) as failure:
        client.generate("a", controller=controller, controller_arg=argument).result()
    assert str(failure.value).endswith(f"aici_host_stop\nThe end of its log:\n{seen}")
