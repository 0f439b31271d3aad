// The neighbouring elements that one thread works on, as fp32 and as they lie in memory.
#pragma once

#include "prelude.cuh"

namespace kitchen::gpu {

template <int N>
struct Lanes {
  float lane[N];

  Lanes() = default;
  KITCHEN_INLINE Lanes(float x) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      lane[i] = x;
    }
  }

  // The lanes `formula(0)`, `formula(1)` and so on.
  template <class Formula>
  KITCHEN_INLINE static Lanes of(Formula formula) {
    Lanes result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      result.lane[i] = formula(i);
    }
    return result;
  }

  KITCHEN_INLINE float operator[](int i) const { return lane[i]; }

  friend KITCHEN_INLINE Lanes operator+(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  friend KITCHEN_INLINE Lanes operator-(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] - b[i]; });
  }
  friend KITCHEN_INLINE Lanes operator*(Lanes a, Lanes b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  friend KITCHEN_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) {
    return of([&](int i) { return portable::fused(a[i], b[i], c[i]); });
  }
};

// N elements of a row, from this index on.
template <int N>
struct At {
  Index index;

  using Value = Lanes<N>;
};

// So many bytes as they lie in memory, moved by the widest instructions.
template <int Bytes>
struct Raw {
  unsigned word[(Bytes + 3) / 4];

  KITCHEN_INLINE static Raw load(const char* address) {
    Raw raw;
    if constexpr (Bytes == 2) {
      raw.word[0] = *reinterpret_cast<const unsigned short*>(address);
    } else if constexpr (Bytes == 4) {
      raw.word[0] = *reinterpret_cast<const unsigned*>(address);
    } else if constexpr (Bytes == 8) {
      const uint2 words = *reinterpret_cast<const uint2*>(address);
      raw.word[0] = words.x, raw.word[1] = words.y;
    } else {
#pragma unroll
      for (int i = 0; i < Bytes / 4; i += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(address + 4 * i);
        raw.word[i] = words.x, raw.word[i + 1] = words.y;
        raw.word[i + 2] = words.z, raw.word[i + 3] = words.w;
      }
    }
    return raw;
  }

  KITCHEN_INLINE void store(char* address) const {
    if constexpr (Bytes == 2) {
      *reinterpret_cast<unsigned short*>(address) = static_cast<unsigned short>(word[0]);
    } else if constexpr (Bytes == 4) {
      *reinterpret_cast<unsigned*>(address) = word[0];
    } else if constexpr (Bytes == 8) {
      *reinterpret_cast<uint2*>(address) = make_uint2(word[0], word[1]);
    } else {
#pragma unroll
      for (int i = 0; i < Bytes / 4; i += 4) {
        *reinterpret_cast<uint4*>(address + 4 * i) =
            make_uint4(word[i], word[i + 1], word[i + 2], word[i + 3]);
      }
    }
  }
};

// The first N elements of type T in some bytes.
template <class T, int N, int Bytes>
KITCHEN_INLINE Lanes<N> widened(const Raw<Bytes>& raw) {
  return Lanes<N>::of([&](int i) {
    if constexpr (sizeof(T) == 4) {
      return from_bits(raw.word[i]);
    } else {
      return widen_half(static_cast<unsigned short>(raw.word[i / 2] >> i % 2 * 16), T{});
    }
  });
}

template <class T, int N>
KITCHEN_INLINE Raw<N * sizeof(T)> narrowed(Lanes<N> x) {
  Raw<N * sizeof(T)> raw;
#pragma unroll
  for (int i = 0; i < N; i += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) {
      raw.word[i] = to_bits(narrow<float>(x[i]));
    } else {
      raw.word[i / 2] = narrow_pair<T>(x[i], x[(i + 1) % N]);
    }
  }
  return raw;
}

// Returns `body(T{})`, with the storage type of a float dtype.
template <class Body>
KITCHEN_INLINE auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    return body(float{});
  }
  return dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

}  // namespace kitchen::gpu
