#include <algorithm>
#include <cstring>
#ifdef __FMA__
#include <immintrin.h>
#endif

#include "fractals.h"
#include "numbers.h"

namespace ascend_model {
namespace {

// Products of at least this many fractals take long enough to follow one another with no barrier.
// The vendor's matmul library places its barriers by the same number.
constexpr int64_t kFractalsWithoutBarrier = 10;

// The factors as floats: the left row by row, and the right in panels of 16 columns.
constexpr int64_t kMostElements = 64 * 1024 / 2;
alignas(64) float left_rows[kMostElements + 4 * 4096];
alignas(64) float right_panels[kMostElements];

// Unpacks whole lines, so rows and panels are `depth` long: k, rounded up to a line.
template <typename T>
void Unpack(const T* __restrict left, const T* __restrict right, int64_t m, int64_t panels,
            int64_t depth) {
  constexpr int64_t kLine = kBlock / sizeof(T);
  const int64_t lines = depth / kLine;
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t row = 0; row < m; ++row) {
      // With one row the instruction becomes a GEMV, which reads that row as a plain vector.
      const int64_t at = m == 1 ? line : (row / kSide * lines + line) * kSide + row % kSide;
      for (int64_t lane = 0; lane < kLine; ++lane) {
        left_rows[row * depth + line * kLine + lane] = Widen(left[at * kLine + lane]);
      }
    }
    for (int64_t panel = 0; panel < panels; ++panel) {
      float fractal[kSide * kLine];
      for (int64_t index = 0; index < kSide * kLine; ++index) {
        fractal[index] = Widen(right[(line * panels + panel) * kSide * kLine + index]);
      }
      float* out = right_panels + (panel * depth + line * kLine) * kSide;
      for (int64_t lane = 0; lane < kLine; ++lane) {
#pragma GCC unroll 16
        for (int64_t column = 0; column < kSide; ++column) {
          out[lane * kSide + column] = fractal[column * kLine + lane];
        }
      }
    }
  }
}

// The vendor does not give the order of the sum. Here an instruction sums its own products from
// zero, by fused multiply-adds in rising k, and then adds that to the target. So the bits depend on
// how a kernel cuts k, and on nothing else.
constexpr int kRowsAtOnce = 4;

// Written with the compiler's vectors, which it keeps in registers as it does not arrays.
using Octet [[gnu::vector_size(32), gnu::aligned(4)]] = float;

[[gnu::noinline]] void SumProducts(const float* rows, int64_t depth, const float* panel, int64_t k,
                                   float (*result)[kSide]) {
  constexpr int kOctets = kRowsAtOnce * 2;
  Octet sums[kOctets] = {};
  for (int64_t index = 0; index < k; ++index) {
#pragma GCC unroll 8
    for (int octet = 0; octet < kOctets; ++octet) {
      const float factor = rows[octet / 2 * depth + index];
      const float* columns = panel + index * kSide + octet % 2 * 8;
#ifdef __FMA__
      sums[octet] = _mm256_fmadd_ps(_mm256_set1_ps(factor), _mm256_loadu_ps(columns), sums[octet]);
#else
      for (int lane = 0; lane < 8; ++lane) {
        sums[octet][lane] = __builtin_fmaf(factor, columns[lane], sums[octet][lane]);
      }
#endif
    }
  }
#pragma GCC unroll 8
  for (int octet = 0; octet < kOctets; ++octet) {
    reinterpret_cast<Octet*>(result)[octet] = sums[octet];
  }
}

}  // namespace

void Multiply(const Local& product, const Local& left, const Local& right, Type type,
              const AscendC::MmadParams& shape) {
  Instruction instruction("Mmad", PIPE_M);
  const int64_t m = shape.m;
  const int64_t n = shape.n;
  const int64_t k = shape.k;
  CheckRange(instruction.name, "m", m, 0, 4095);
  CheckRange(instruction.name, "n", n, 0, 4095);
  CheckRange(instruction.name, "k", k, 0, 4095);
  if (shape.unitFlag != 0 || shape.cmatrixSource) {
    Fault("Mmad: the model has neither unitFlag nor the bias table");
  }
  ++core.counts.cube_instructions;
  if (m == 0 || n == 0 || k == 0) {
    return;
  }
  const int64_t bands = CeilDiv(m, kSide);
  const int64_t panels = CeilDiv(n, kSide);
  const int64_t lines = CeilDiv(k * SizeOf(type), kBlock);
  const int64_t depth = lines * kBlock / SizeOf(type);
  const Blocks of_left{m == 1 ? lines : bands * lines * kSide};
  const Blocks of_right{lines * panels * kSide};
  const Blocks of_product{bands * panels * kSide * kProductRowBytes / kBlock};
  const uint8_t* a = instruction.In(Memory::kL0A).Read(left, of_left, kFractalBytes);
  const uint8_t* b = instruction.In(Memory::kL0B).Read(right, of_right, kFractalBytes);
  uint8_t* c = instruction.In(Memory::kL0C).Write(product, of_product, kSide * kProductRowBytes);
  Dispatch<float, Half, Bfloat16>(type, [&](auto sample) {
    using T = decltype(sample);
    Unpack(reinterpret_cast<const T*>(a), reinterpret_cast<const T*>(b), m, panels, depth);
  });
  const bool from_zero = shape.cmatrixInitVal;
  for (int64_t panel = 0; panel < panels; ++panel) {
    auto* out = reinterpret_cast<float (*)[kSide]>(c + panel * bands * kSide * kProductRowBytes);
    const int64_t columns = std::min(kSide, n - panel * kSide);
    float sums[kRowsAtOnce][kSide];
    for (int64_t row = 0; row < m; ++row) {
      if (row % kRowsAtOnce == 0) {
        SumProducts(left_rows + row * depth, depth, right_panels + panel * depth * kSide, k, sums);
      }
      for (int64_t column = 0; column < kSide; ++column) {
        const float before = out[row][column];
        out[row][column] = (from_zero ? 0.0f : before) + sums[row % kRowsAtOnce][column];
      }
      // Whatever lies past n and m in the last fractals is undefined.
      std::fill(out[row] + columns, out[row] + kSide, FloatOf(UINT32_MAX));
    }
    std::memset(out + m, kPoison, (bands * kSide - m) * kProductRowBytes);
  }
  if (m / kSide * (n / kSide) >= kFractalsWithoutBarrier) {
    Barrier(PIPE_M);
  }
}

}  // namespace ascend_model

void AscendC::SetHF32Mode(bool hf32Mode) {
  ascend_model::RequireCubeCore("SetHF32Mode");
  if (hf32Mode) {
    ascend_model::Fault("SetHF32Mode: the model has only products of whole fp32 numbers");
  }
}
