// What an x86 CPU can run. The compilers' own test needs a library that clang-cl does not link.
#pragma once

namespace kitchen::cpu {

// Each is true only if the operating system also saves the registers.
struct X86Features {
  bool avx2;    // With FMA and F16C.
  bool avx512;  // F, BW, DQ and VL.
  bool avx_vnni, avx512_vnni, avx512_bf16;
  bool amx_int8;  // A process may still have to ask for the tiles.
};

const X86Features& x86_features();

}  // namespace kitchen::cpu
