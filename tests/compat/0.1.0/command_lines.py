"""The command lines that a script written for 0.1.0 runs, each with the status that it exits with.

They run in the home folder of a daemon that was started with laneway.toml.
"""

COMMANDS = [
    "laneway",
    "laneway run",
    "laneway serve",
    "laneway cluster",
    "laneway status",
    "laneway top",
    "laneway pull",
    "laneway service install",
    "laneway-bench",
]

QUICK = {
    "laneway --version": 0,
    "laneway run --socket socket --model model --system Hi --max-tokens 2 --temperature 0.5"
    " --seed 1 --think hello there": 0,
    "laneway status --socket absent": 1,
    "laneway serve --config laneway.toml --lanes 0": 2,
}

SLOW = {
    "laneway -h": 0,
    "laneway run --socket socket --raw --no-think --max-tokens 2 hello": 0,
    "laneway run --socket socket --controller steer.wasm --controller-arg a hello": 0,
    "laneway run --socket socket --raw --system Hi hello": 2,
    "laneway status --socket socket": 0,
    "laneway top --socket socket --interval 0.5": 1,  # it has no terminal
    "laneway pull model --cache-dir pulled": 0,
    "laneway pull model --cache-dir pulled --weights q4": 0,
    "laneway pull model --cache-dir pulled --weights q8": 0,
    "laneway pull model --cache-dir pulled --weights bf16": 0,
    "laneway service install --root system --model model --model other --http 127.0.0.1:8080"
    " --api-key-file api-keys": 0,
    "laneway service install --user --root user": 0,
    "laneway serve --model ./absent --socket unused --state-dir state --cache-dir cache": 3,
}

BENCH = (
    "laneway-bench ours=socket -w prefill:16 --workload decode:1 --rounds 1 --out bench"
    " --pid ours=$DAEMON_PID --model default --api-key unused --threads 1 --weight-mb 1"
    " --weight-millions 1"
)

# The values that these settings of `laneway serve` take.
CHOICES = {
    "weights": ["q8", "q4", "bf16"],
    "kv": ["f16", "f32", "q8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"],
    "kernels": ["avx512", "avx512bw", "avx2", "neon", "portable"],
    "flash_attention": ["auto", "on", "off"],
    "speculate": ["auto", "off"],
    "share_prefixes": ["user", "all", "off"],
    "log_level": ["debug", "info", "warning", "error"],
}
