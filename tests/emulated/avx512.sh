#!/usr/bin/env bash
# Runs the kernel tests on the AVX-512 and AVX-VNNI families, with SIMDe (libsimde-dev) standing in for the CPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
kernels=engine/laneway_engine/kernels
out=build/avx512
mkdir -p $out

flags=(-Og -fPIC -ffp-contract=off -Wno-psabi)
for family in avx512 avx512bw avxvnni; do
    cc "${flags[@]}" -c $kernels/family/family.c -o $out/family.o -Itests/emulated/avx512 \
        -DFAMILY=emulated -DSIMD_HEADER="\"../simd/$family.h\""
    # The library has this one family under every name, and believes that the CPU has it.
    cc "${flags[@]}" -O2 -shared -pthread $kernels/*.c $out/family.o -lm -o $out/kernels.so \
        -Dfamily_{avx512,avx512bw,avx2,portable}=emulated '-D__builtin_cpu_supports(x)=1'

    .venv/bin/pytest -q tests/engine/test_{kernels,encoder_kernels,weights}.py tests/engine/test_same_logits.py \
        --kernel-library "$PWD/$out/kernels.so" --family avx512
done
