// The small products that the connection is made of, on fp32 rows of a padded width.
#pragma once
#include "rows.h"

// Two stretches of memory that will be needed soon. Fetching a little of each in every step of a loop hides the
// wait behind its arithmetic. The hardware's own prefetcher loses track of rows this short.
struct Upcoming {
  const char *first, *second;
  int64_t first_step, second_step;

  void fetch() {
    __builtin_prefetch(first += first_step, 0, 2);
    __builtin_prefetch(second += second_step, 0, 2);
  }
};

// out[o] = sum_i factors[i * IN_STRIDE + o * OUT_STRIDE] * in[i], where out's rows follow each other.
template <int IN, int OUT, int IN_STRIDE = OUT, int OUT_STRIDE = 1>
INLINE void mix(const float* const* in, const float* __restrict factors, float* __restrict out, int64_t width,
                Upcoming next) {
  for (int64_t d = 0; d < width; d += LANES) {
    vec sums[OUT] = {};
    for (int part = 0; part < 2; part++) next.fetch();
    UNROLL for (int i = 0; i < IN; i++) {
      vec value = load(in[i] + d);
      UNROLL for (int o = 0; o < OUT; o++) sums[o] += factors[i * IN_STRIDE + o * OUT_STRIDE] * value;
    }
    UNROLL for (int o = 0; o < OUT; o++) store(out + o * width + d, sums[o]);
  }
}

// out[a * B + b] = left[a] . right[b], where left's rows follow each other.
template <int A, int B>
INLINE void dots(const float* left, const float* const* right, float* out, int64_t width) {
  constexpr int AT_ONCE = A % 2 == 0 && B <= 6 ? 2 : 1;  // As many sums as fit in 16 registers.
  for (int first = 0; first < A; first += AT_ONCE) {
    vec sums[AT_ONCE][B] = {};
    for (int64_t d = 0; d < width; d += LANES) {
      UNROLL for (int b = 0; b < B; b++) {
        vec value = load(right[b] + d);
        UNROLL for (int a = 0; a < AT_ONCE; a++) sums[a][b] += load(left + (first + a) * width + d) * value;
      }
    }
    UNROLL for (int a = 0; a < AT_ONCE; a++) UNROLL for (int b = 0; b < B; b++) out[(first + a) * B + b] = sum(sums[a][b]);
  }
}

// Matrix products work on TILE rows of the result at a time.
constexpr int TILE = 4;

// A matrix of which single numbers are read, so that either axis may be the contiguous one.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
};

// sums += a [TILE, depth] times b [depth, VECTORS * LANES].
template <int VECTORS>
INLINE void accumulate(vec (&sums)[TILE][VECTORS], Strided a, const float* b, int64_t b_stride, int64_t depth,
                       Upcoming& next) {
  for (int64_t k = 0; k < depth; k++, a.data += a.column_stride, b += b_stride) {
    vec row[VECTORS];
    next.fetch();
    UNROLL for (int v = 0; v < VECTORS; v++) row[v] = load(b + v * LANES);
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < VECTORS; v++)
      sums[t][v] += a.data[t * a.row_stride] * row[v];
  }
}

template <int VECTORS>
static void add_columns(float* c, Strided a, const float* b, int64_t rows, int64_t depth, int64_t stride,
                        Upcoming next) {
  for (int64_t row = 0; row < rows; row += TILE, c += TILE * stride, a.data += TILE * a.row_stride) {
    vec sums[TILE][VECTORS];
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < VECTORS; v++)
      sums[t][v] = load(c + t * stride + v * LANES);
    accumulate(sums, a, b, stride, depth, next);
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < VECTORS; v++)
      store(c + t * stride + v * LANES, sums[t][v]);
  }
}

// c [rows, columns] += a [rows, depth] times b [depth, columns]; rows in whole tiles, columns in whole vectors.
static void add_product(float* c, Strided a, const float* b, int64_t rows, int64_t depth, int64_t columns,
                        Upcoming next) {
  for (int64_t done = 0, vectors; done < columns; done += vectors * LANES) {
    int64_t left = (columns - done) / LANES;
    vectors = left == 4 ? 2 : smaller(left, 3);
    auto add = vectors == 3 ? add_columns<3> : vectors == 2 ? add_columns<2> : add_columns<1>;
    add(c + done, a, b + done, rows, depth, columns, next);
  }
}
