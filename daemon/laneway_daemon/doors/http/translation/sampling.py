"""Every dialect takes the same sampling fields, under Laneway's names and others'."""

from laneway_daemon.doors.http.translation.fields import Json

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "logit_bias", "seed", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "date"),
)
_RENAMED = {"repeat_penalty": "repetition_penalty", "repeat_last_n": "penalty_window"}
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_TUNING = ("mirostat_tau", "mirostat_eta")  # they matter only beside `mirostat`

SHARED_OPTIONS = frozenset({*_SAME_NAME, *_RENAMED, *_TUNING})
# Other servers honour these, and a reply would differ without them.
OTHER_SAMPLERS: dict[str, list[object]] = {
    **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range")},
    **{name: [0] for name in ("top_a", "min_tokens")},
    "top_n_sigma": [0, -1],
    "tfs_z": [1],
    "use_beam_search": [False],
    "lora": [[]],
}


def without_empty_stops(stop: object) -> object:
    """Return stop strings without the empty ones, by which clients mean none."""
    return [each for each in stop if each != ""] if isinstance(stop, list) else stop or []


def read_shared_options(fields: Json) -> Json:
    """Return the SHARED_OPTIONS that a JSON body sets, such as `temperature`, as request options.

    The keys of `logit_bias` become integers, and a negative `seed` gains 2**63. The values by which
    clients turn something off, such as a `top_k` of -1, become Laneway's.
    """
    names = {name: name for name in _SAME_NAME} | _RENAMED
    options = {ours: fields[name] for name, ours in names.items() if fields.get(name) is not None}
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
        options["logit_bias"] = {
            int(key) if key.isdecimal() and len(key) < 20 else key: bias[key] for key in bias
        }
    if type(seed := options.get("seed")) is int and seed < 0:  # the APIs' seeds are signed
        options["seed"] = seed + 2**63
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if fields.get("repeat_penalty") == 0:
        options["repetition_penalty"] = 1
    if fields.get("repeat_last_n") == 0:
        options |= _NO_PENALTIES
    elif fields.get("repeat_last_n") == -1:  # the whole context
        options["penalty_window"] = 0
    return options
