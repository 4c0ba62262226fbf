// Conversions between fp32 and the narrow formats, on their bits. All round to nearest, ties to even.
#pragma once
#include "vector.h"

enum Dtype : int64_t { FP32, BF16, FP16 };

INLINE ivec magnitude(vec x) { return (ivec)x & 0x7fffffff; }

// The magnitude's bits in a format with this many fraction bits and this exponent bias. Overflow is the caller's.
template <int FRACTION, int BIAS>
INLINE ivec narrow(vec x) {
  constexpr int DROPPED = 23 - FRACTION;
  ivec bits = magnitude(x);
  ivec normal = (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)) >> DROPPED;
  // Beside this float, whose last bit is worth the format's smallest step, the hardware does the rounding.
  ivec anchor = ivec{} + ((128 - BIAS + DROPPED) << 23);
  ivec subnormal = (ivec)((vec)bits + (vec)anchor) - anchor;
  return bits < (128 - BIAS) << 23 ? subnormal : normal;
}

// The reverse, for finite values.
template <int FRACTION, int BIAS>
INLINE vec widen(ivec bits) {
  vec normal = (vec)((bits << (23 - FRACTION)) + ((127 - BIAS) << 23));
  vec subnormal = __builtin_convertvector(bits, vec) * (1.0f / (1 << (FRACTION + BIAS - 1)));
  return bits < 1 << FRACTION ? subnormal : normal;
}

INLINE ivec to_fp16(vec x) {
  ivec bits = narrow<10, 15>(x);
  return (x != x ? 0x7e00 + ivec{} : bits > 0x7c00 ? 0x7c00 + ivec{} : bits) | (((ivec)x >> 16) & 0x8000);
}

INLINE vec from_fp16(ivec bits) {
  ivec size = bits & 0x7fff;
  ivec wide = size >= 0x7c00 ? (size << 13) | 0x7f800000 : (ivec)widen<10, 15>(size);
  return (vec)((uvec)wide | (uvec)(bits & 0x8000) << 16);
}

INLINE ivec to_bf16(vec x) {
  uvec bits = (uvec)x;
  return x != x ? 0x7fc0 + ivec{} : (ivec)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

INLINE vec from_bf16(ivec bits) { return (vec)((uvec)bits << 16); }

// float8_e4m3fn, for values within +-448.
INLINE ivec to_fp8(vec x) { return narrow<3, 7>(x) | (((ivec)x >> 24) & 0x80); }
INLINE vec from_fp8(ivec bits) { return (vec)((uvec)widen<3, 7>(bits & 0x7f) | (uvec)(bits & 0x80) << 24); }

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

INLINE void store_bytes(uint8_t* to, ivec codes) {
  bytes packed = __builtin_convertvector(__builtin_convertvector(codes, halves), bytes);
  memcpy(to, &packed, sizeof packed);
}

// The low bytes of two vectors.
INLINE void store_bytes(uint8_t* to, ivec low, ivec high) {
#if LANES == 8 && defined(__AVX2__)
  const __m256i words = _mm256_packus_epi32((__m256i)(low & 0xff), (__m256i)(high & 0xff));
  const __m256i packed = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words, words), (__m256i)ivec{0, 4, 1, 5});
  _mm_storeu_si128((__m128i*)to, _mm256_castsi256_si128(packed));
#else
  store_bytes(to, low);
  store_bytes(to + LANES, high);
#endif
}

// `count` is LANES but at the end of a row.
INLINE vec load_halves(const uint16_t* from, Dtype dtype, int64_t count) {
  halves packed = {};
  memcpy(&packed, from, 2 * count);
  ivec bits = __builtin_convertvector(packed, ivec);
  return dtype == BF16 ? from_bf16(bits) : from_fp16(bits);
}

INLINE void store_halves(uint16_t* to, vec x, Dtype dtype, int64_t count) {
  halves packed = __builtin_convertvector(dtype == BF16 ? to_bf16(x) : to_fp16(x), halves);
  memcpy(to, &packed, 2 * count);
}
