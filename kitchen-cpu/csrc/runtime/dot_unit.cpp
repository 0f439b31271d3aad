#include "runtime/dot_unit.h"

#include <algorithm>
#include <atomic>

#include "runtime/x86_features.h"

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kitchen::cpu {
namespace {

std::atomic<DotUnit> limit{DotUnit::kTiles};

#if defined(KITCHEN_X86)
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
  if (!x86_features().avx512_vnni) {
    return DotUnit::kPairs;
  }
  return x86_features().amx_int8 && may_use_tiles() ? DotUnit::kTiles : DotUnit::kQuads;
}

DotUnit present(int lanes) {
  if (lanes == 16) {
    static const DotUnit unit = for_avx512();
    return unit;
  }
  return lanes == 8 && x86_features().avx_vnni ? DotUnit::kQuads : DotUnit::kPairs;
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
