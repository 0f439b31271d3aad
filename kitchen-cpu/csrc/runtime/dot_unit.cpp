#include "runtime/dot_unit.h"

#include <algorithm>
#include <atomic>

#if defined(KITCHEN_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kitchen::cpu {
namespace {

std::atomic<DotUnit> limit{DotUnit::kTiles};

#if defined(KITCHEN_X86)
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

// Linux saves the tiles' 8 KiB only for a process that has asked it to.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

DotUnit for_avx512() {
  constexpr unsigned kVnni = 1 << 11, kAmxTileAndInt8 = 3 << 24;
  const Features features(0);
  if (!(features.ecx & kVnni)) {
    return DotUnit::kPairs;
  }
  const bool has_amx = (features.edx & kAmxTileAndInt8) == kAmxTileAndInt8;
  return has_amx && may_use_tiles() ? DotUnit::kTiles : DotUnit::kQuads;
}

DotUnit for_avx2() {
  constexpr unsigned kAvxVnni = 1 << 4;
  return Features(0).eax >= 1 && Features(1).eax & kAvxVnni ? DotUnit::kQuads : DotUnit::kPairs;
}

DotUnit present(int lanes) {
  if (lanes == 16) {
    static const DotUnit unit = for_avx512();
    return unit;
  }
  static const DotUnit unit = for_avx2();
  return lanes == 8 ? unit : DotUnit::kPairs;
}
#elif defined(KITCHEN_ARM) && defined(__linux__)
DotUnit present(int) {
  constexpr unsigned long kDotProduct = 1 << 20;
  return getauxval(AT_HWCAP) & kDotProduct ? DotUnit::kQuads : DotUnit::kPairs;
}
#elif defined(KITCHEN_ARM) && defined(__ARM_FEATURE_DOTPROD)
DotUnit present(int) { return DotUnit::kQuads; }
#else
DotUnit present(int) { return DotUnit::kPairs; }
#endif

}  // namespace

DotUnit dot_unit(int lanes) { return std::min(present(lanes), limit.load()); }

void limit_dot_unit(DotUnit best) { limit = best; }

}  // namespace kitchen::cpu
