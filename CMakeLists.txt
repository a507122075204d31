# Plain shared libraries, loaded through ctypes: the build needs no Python headers.
cmake_minimum_required(VERSION 3.24)
project(laneway LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A contraction that the compiler chose for one tile and not another would change the logits.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include(CheckCCompilerFlag)
find_package(Threads REQUIRED)

add_library(laneway_atomics MODULE abi/laneway_abi/shared_memory/atomics.c)
install(TARGETS laneway_atomics DESTINATION laneway_abi/shared_memory)

set(kernels engine/laneway_engine/kernels)
add_library(laneway_kernels MODULE
  ${kernels}/attend.c ${kernels}/experts.c ${kernels}/families.c ${kernels}/forward.c
  ${kernels}/pack.c ${kernels}/pool.c ${kernels}/recurrent.c ${kernels}/repack.c
  ${kernels}/round.c ${kernels}/row_ops.c ${kernels}/sample.c ${kernels}/scratch.c
  ${kernels}/select.c)
target_link_libraries(laneway_kernels PRIVATE Threads::Threads m)
install(TARGETS laneway_kernels DESTINATION laneway_engine/kernels)

function(add_family name)
  add_library(${name} OBJECT ${kernels}/family/family.c)
  target_compile_definitions(${name} PRIVATE FAMILY=family_${name} SIMD_HEADER="../simd/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(laneway_kernels PRIVATE ${name})
endfunction()

# An older compiler builds the library without this family.
function(add_newer_family name)
  list(GET ARGN -1 flag)
  check_c_compiler_flag(${flag} compiles_${name})
  if(compiles_${name})
    add_family(${name} ${ARGN})
    target_compile_definitions(laneway_kernels PRIVATE HAS_${name})
  endif()
endfunction()

add_family(portable -O2) # -O3 takes six times as long to compile it
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(ymm -mavx2 -mfma -mf16c)
  add_family(avx2 ${ymm})
  add_newer_family(avxvnni ${ymm} -mavxvnni)
  set(zmm -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_family(avx512bw ${zmm})
  add_family(avx512 ${zmm} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_family(neon -march=armv8.2-a+dotprod)
  add_newer_family(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

add_library(laneway_limits MODULE benchmarks/laneway_bench/limits.c)
install(TARGETS laneway_limits DESTINATION laneway_bench)
