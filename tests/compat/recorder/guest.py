"""The controller that the records hold, which uses each kind of result that a step may have."""

from tests.support.guests import DRAW, edit, tiny_guest

A, B, C, D = 260, 261, 262, 263  # tokens of the tiny model
_VOCABULARY_BYTES = 40

_FIELDS = """
  (import "env" "aici_host_module_arg" (func $argument (result i32)))
  {imports}
  (global $steps (mut i32) (i32.const 0))
"""
# It logs its argument, sets a variable and forks. Each branch then backtracks, draws and ends.
_STEP = """
  (global.set $steps (i32.add (global.get $steps) (i32.const 1)))
  (if (i32.eq (global.get $steps) (i32.const 1)) (then
    (i32.store (i32.const 0) (i32.const 16))
    (i32.store (i32.const 4) (call $read (call $argument) (i32.const 16) (i32.const 256)))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
    (drop (call $store @variable))
    (return (call $result @fork))))
  (if (i32.eq (global.get $steps) (i32.const 2)) (then (return (call $result @replace))))
  (if (i32.eq (global.get $steps) (i32.const 3)) (then
    (drop (call $mask @allowed (drop)))
    (return (call $result @draw))))
  (call $result @end)
"""


def steering_guest(imports=""):
    """Its two branches say "acd" and "bcd"."""
    return tiny_guest(
        _STEP,
        fields=_FIELDS.format(imports=imports),
        variable={"WriteVar": {"name": "x", "value": b"hi".hex(), "op": "Set"}},
        fork={"branches": [edit(forced=[A, A]), edit(forced=[B, B])]},
        replace={"branches": [edit(backtrack=1, forced=[C])]},
        allowed=(1 << D).to_bytes(_VOCABULARY_BYTES, "little"),
        draw={"branches": [DRAW | {"temperature": 0.5}]},
        end={"branches": []},
    )
