// Vectors of floats as wide as the host's, in the vector types of GCC and Clang.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "These kernels rely on NaN and on exact rounding: build them without fast maths."
#endif
#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
// Unrolling is what keeps a small array of vectors in registers.
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

INLINE vec splat(float value) { return value - vec{}; }
INLINE vec load(const float* from) { return *(const unaligned_vec*)from; }
INLINE void store(float* to, vec value) { *(unaligned_vec*)to = value; }

// For a vector with several uses. GCC would otherwise load it again for each, when it tunes for Zen.
INLINE vec load_once(const float* from) {
  vec value = load(from);
#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX__))
  asm("" : "+v"(value));
#endif
  return value;
}

// Both let a NaN through.
INLINE vec at_most(vec x, float bound) { return x > bound ? splat(bound) : x; }
INLINE vec at_least(vec x, float bound) { return x < bound ? splat(bound) : x; }

INLINE float sum(vec x) {
  typedef float quad __attribute__((vector_size(16)));
  quad quads[LANES / 4];
  memcpy(quads, &x, sizeof x);
  UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Every lane gets the greatest.
template <class Vector>
INLINE Vector greatest(Vector x) {
  auto top = x[0];
  UNROLL for (int lane = 1; lane < LANES; lane++) top = x[lane] > top ? x[lane] : top;
  return top - Vector{};
}

// Adding this rounds a small float to a whole number, ties to even, and leaves that number in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2, where seven terms of the series reach fp32's precision.
INLINE vec exponential(vec x) {
  vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  vec r = x - n * 0x1.62e4p-1f - n * 1.42860682e-6f;  // ln(2) in two parts, so the first product is exact.
  vec series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
  vec result = series * (vec)(((uvec)shifted + 127) << 23);
  return x < -87.0f ? vec{} : x > 87.0f ? splat(__builtin_inff()) : result;
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }
