#include "runtime/x86_features.h"

#include <initializer_list>

namespace kitchen::cpu {
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf result;
  asm volatile("cpuid"
               : "=a"(result.eax), "=b"(result.ebx), "=c"(result.ecx), "=d"(result.edx)
               : "a"(leaf), "c"(subleaf));
  return result;
}

// The kinds of register that the operating system saves.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has(unsigned word, std::initializer_list<int> bits) {
  for (const int bit : bits) {
    if (!(word >> bit & 1)) {
      return false;
    }
  }
  return true;
}

X86Features detect() {
  constexpr int kFma = 12, kOsSaves = 27, kAvx = 28, kF16c = 29;
  constexpr int kAvx2 = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31;
  constexpr int kVnni = 11, kAmxTile = 24, kAmxInt8 = 25, kAvxVnni = 4, kBf16 = 5;
  constexpr int kXmm = 1, kYmm = 2, kMasks = 5, kZmm = 6, kMoreZmm = 7;

  if (cpuid(0).eax < 7 || !has(cpuid(1).ecx, {kFma, kOsSaves, kAvx, kF16c})) {
    return {};
  }
  const unsigned saved = saved_registers();
  const Leaf first = cpuid(7), second = first.eax >= 1 ? cpuid(7, 1) : Leaf{};
  const bool avx2 = has(saved, {kXmm, kYmm}) && has(first.ebx, {kAvx2});
  const bool avx512 =
      avx2 && has(saved, {kMasks, kZmm, kMoreZmm}) && has(first.ebx, {kF, kDq, kBw, kVl});
  return {
      .avx2 = avx2,
      .avx512 = avx512,
      .avx_vnni = avx2 && has(second.eax, {kAvxVnni}),
      .avx512_vnni = avx512 && has(first.ecx, {kVnni}),
      .avx512_bf16 = avx512 && has(second.eax, {kBf16}),
      .amx_int8 = avx512 && has(first.edx, {kAmxTile, kAmxInt8}),
  };
}

}  // namespace

const X86Features& x86_features() {
  static const X86Features features = detect();
  return features;
}

}  // namespace kitchen::cpu
