#!/usr/bin/env bash
# Cross-compiles Laneway for AArch64, and runs the kernel tests on the NEON families under qemu-user.
# Debian's arm64 Python is unpacked into build/neon; nothing is installed on the machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/neon
python=(qemu-aarch64 -L "$out/sysroot" "$out/sysroot/usr/bin/python3")

if [ ! -e "$out/ready" ]; then
    rm -rf "$out"
    mkdir -p "$out"/{lists,archives}/partial "$out/sysroot"
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
        "-oAPT::Sandbox::User=$(id -un)" "-oDir::State::Lists=$out/lists" "-oDir::Cache=$out"
        -oDir::State::Status=/dev/null)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$out"/archives/*.deb; do dpkg -x "$package" "$out/sysroot"; done
    version=$("${python[@]}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    .venv/bin/pip install -q --target "$out/site" --only-binary=:all: --python-version "$version" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        gguf ml_dtypes msgpack msgspec numpy posix_ipc pytest pytest-timeout safetensors
    touch "$out/ready"
fi

cmake -S . -B "$out/cmake" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
cmake --build "$out/cmake" --parallel "$(nproc)"

run() {
    local cpu=$1 family=$2
    shift 2
    PYTHONPATH=$out/site:abi:engine:clients OPENBLAS_NUM_THREADS=1 OPENBLAS_CORETYPE=ARMV8 \
        QEMU_CPU=$cpu "${python[@]}" -m pytest -q -p no:cacheprovider \
        --kernel-library "$out/cmake/liblaneway_kernels.so" --family "$family" "$@"
}
run neoverse-n1 neon tests/engine/test_{kernels,encoder_kernels,weights,same_logits}.py
# This family differs only in its products of quantised weights.
run max,sve=off,pauth=off i8mm tests/engine/test_weights.py \
    tests/engine/test_same_logits.py::test_batch_mates_chunks_threads_and_forks_change_nothing
