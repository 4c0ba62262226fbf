// Quantising to int8 or fp8 with a scale, exactly as the portable back end does.
#pragma once
#include "rows.h"

enum Quant : int64_t { NONE, INT8, INT8_STATIC, FP8 };

INLINE float largest_code(Quant quant) { return quant == INT8 ? 127 : 448; }
INLINE vec zero_if_nan(vec x) { return x == x ? x : vec{}; }
// As integers, magnitudes keep their order and a NaN is the largest.
INLINE ivec larger_magnitude(ivec top, vec x) { return magnitude(x) > top ? magnitude(x) : top; }

INLINE vec in_steps(vec x, vec scale, Quant quant) {
  const vec ratio = zero_if_nan(x / (scale == 0 ? splat(1) : scale));
  return at_least(at_most(ratio, largest_code(quant)), -largest_code(quant));
}

// The code is in the low byte.
INLINE ivec to_code(vec steps, Quant quant) { return quant == INT8 ? (ivec)(steps + ROUNDER) : to_fp8(steps); }

// Returns the row's scale, and writes either its codes or, given `values`, what they stand for.
// `meanwhile(d)` is called every 64 columns.
template <class Task>
static float quantize(const float* v, int64_t width, Quant quant, uint8_t* codes, float* values, Task meanwhile) {
  ivec tops = {}, others = {};
  for (int64_t d = 0; d < width; d += PAIR) {
    tops = larger_magnitude(tops, load(v + d));
    others = larger_magnitude(others, load(v + d + LANES));
  }
  const float scale = ((vec)greatest(others > tops ? others : tops))[0] / largest_code(quant);
  for (int64_t d = 0; d < width; d += PAIR) {
    if (d % 64 == 0) meanwhile(d);
    const vec low = in_steps(load(v + d), splat(scale), quant), high = in_steps(load(v + d + LANES), splat(scale), quant);
    auto value = [&](vec steps) { return (quant == INT8 ? (steps + ROUNDER) - ROUNDER : from_fp8(to_fp8(steps))) * scale; };
    if (values) {
      store(values + d, value(low));
      store(values + d + LANES, value(high));
    } else {
      store_bytes(codes + d, to_code(low, quant), to_code(high, quant));
    }
  }
  return scale;
}
