// Matmuls with a low-rank factor [rank, width]. They take the time of one pass over the wide rows, so nothing is packed
// into panels, and vectors run along the width. Arithmetic is in fp32 for every dtype.
#pragma once
#include "rows.h"

namespace thin {
constexpr int RANKS = 8, BLOCK = 8;           // of the factor's rows, and of the experts' rows, at a time
constexpr int TOGETHER = LANES == 16 ? 2 : 1;  // rows whose RANKS vectors fit the registers

// One expert's factor, stored as [rank, width] or [width, rank], as fp32 [rank, padded(width)] with zeros around it.
class Factor {
  const int64_t rank, width;
  const bool rank_last;
  const Rows stored;
  Buffer<float> values;

 public:
  Factor(const void* data, Dtype dtype, int64_t rank, int64_t width, bool rank_last)
      : rank(rank), width(width), rank_last(rank_last), stored(data, dtype, rank * width, 1),
        values(round_up(rank, RANKS) * padded(width)) {}

  const float* of(int64_t expert) {
    const float* from = stored.read(expert, 1);
    for (int64_t j = 0; j < rank; j++) {
      float* to = values + j * padded(width);
      if (!rank_last) memcpy(to, from + j * width, width * sizeof(float));
      else for (int64_t d = 0; d < width; d++) to[d] = from[d * rank + j];
    }
    return values;
  }
};

// low [ROWS, RANKS] = wide [ROWS, width] times the transpose of factor [RANKS, width].
template <int ROWS>
INLINE void project(const float* wide, const float* factor, int64_t width, float* low, int64_t stride, const char* next) {
  vec sums[ROWS][RANKS] = {};
  for (int64_t d = 0; d < width; d += LANES) {
    vec x[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) x[i] = load_once(wide + i * width + d), __builtin_prefetch(next + 4 * (ROWS * d + i * LANES));
    UNROLL for (int j = 0; j < RANKS; j++) {
      const vec f = load_once(factor + j * width + d);
      UNROLL for (int i = 0; i < ROWS; i++) sums[i][j] += x[i] * f;
    }
  }
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < RANKS; j++) low[i * stride + j] = sum(sums[i][j]);
}

// wide [ROWS, width] += low [ROWS, RANKS] times factor [RANKS, width].
template <int ROWS>
INLINE void expand(const float* low, int64_t stride, const float* factor, int64_t width, float* wide, const char* next) {
  vec terms[ROWS][RANKS];
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < RANKS; j++) terms[i][j] = splat(low[i * stride + j]);
  for (int64_t d = 0; d < width; d += LANES) {
    vec sums[ROWS] = {};
    UNROLL for (int j = 0; j < RANKS; j++) {
      const vec f = load_once(factor + j * width + d);
      UNROLL for (int i = 0; i < ROWS; i++) sums[i] += terms[i][j] * f;
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
      __builtin_prefetch(next + 4 * (ROWS * d + i * LANES));
      store(wide + i * width + d, load(wide + i * width + d) + sums[i]);
    }
  }
}

// total [RANKS, width] += the transpose of low [count, RANKS] times wide [count, width].
INLINE void outer(const float* low, int64_t stride, const float* wide, int64_t count, int64_t width, float* total,
                  const char* next) {
  for (int64_t d = 0; d < width; d += LANES) {
    vec sums[RANKS];
    UNROLL for (int j = 0; j < RANKS; j++) sums[j] = load(total + j * width + d);
    for (int64_t i = 0; i < count; i++, next += 4 * LANES) {
      const vec x = load_once(wide + i * width + d);
      __builtin_prefetch(next);
      UNROLL for (int j = 0; j < RANKS; j++) sums[j] += low[i * stride + j] * x;
    }
    UNROLL for (int j = 0; j < RANKS; j++) store(total + j * width + d, sums[j]);
  }
}

// Rows `begin` to `end`: low = wide times the factor's transpose or, if `expands`, wide += low times the factor.
static void multiply(int64_t begin, int64_t end, int64_t experts, const int32_t* counts, int64_t rank, int64_t dim,
                     bool expands, Factor& factors, const Rows& lows, const Rows& wides) {
  const int64_t width = padded(dim), stride = padded(rank);
  for (int64_t e = 0, first = 0; e < experts; first += counts[e++]) {
    const int64_t stop = smaller(first + counts[e], end);
    if (stop <= begin) continue;
    const float* factor = factors.of(e);
    for (int64_t count; begin < stop; begin += count) {
      count = stop - begin < TOGETHER ? 1 : TOGETHER;
      const char* next = wides.address(begin + BLOCK);
      float *wide = (float*)wides.read(begin, count), *low = expands ? (float*)lows.read(begin, count) : lows.start(begin);
      for (int64_t j = 0; j < rank; j += RANKS) {
        const float* part = factor + j * width;
        if (expands && count == 1) expand<1>(low + j, stride, part, width, wide, next);
        else if (expands) expand<TOGETHER>(low + j, stride, part, width, wide, next);
        else if (count == 1) project<1>(wide, part, width, low + j, stride, next);
        else project<TOGETHER>(wide, part, width, low + j, stride, next);
      }
      (expands ? wides : lows).finish(begin, count);
    }
  }
}

// `count` rows from `first`: total [rank, padded(dim)] = the transpose of low times wide.
static void gradient(int64_t first, int64_t count, int64_t rank, int64_t dim, const Rows& lows, const Rows& wides,
                     float* total) {
  const int64_t width = padded(dim);
  memset(total, 0, round_up(rank, RANKS) * width * sizeof(float));
  for (int64_t row = first; row < first + count; row += BLOCK) {
    const int64_t some = smaller(BLOCK, first + count - row);
    const float *low = lows.read(row, some), *wide = wides.read(row, some);
    for (int64_t j = 0; j < rank; j += RANKS)
      outer(low + j, padded(rank), wide, some, width, total + j * width, wides.address(row + BLOCK));
  }
}
}  // namespace thin
