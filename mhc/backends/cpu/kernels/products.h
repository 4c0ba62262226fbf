// The small products that the connection is made of, on fp32 rows of a padded width.
#pragma once
#include "matmul.h"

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
      vec value = load_once(in[i] + d);
      UNROLL for (int o = 0; o < OUT; o++) sums[o] += factors[i * IN_STRIDE + o * OUT_STRIDE] * value;
    }
    UNROLL for (int o = 0; o < OUT; o++) store(out + o * width + d, sums[o]);
  }
}

// out[a * B + b] = left[a] . right[b], where left's rows follow each other.
template <int A, int B>
INLINE void dots(const float* left, const float* const* right, float* out, int64_t width) {
  constexpr int AT_ONCE = A % 4 == 0 && B <= 6 && LANES == 16 ? 4 : A % 2 == 0 && B <= 6 ? 2 : 1;  // What fits in registers.
  for (int first = 0; first < A; first += AT_ONCE) {
    vec sums[AT_ONCE][B] = {};
    for (int64_t d = 0; d < width; d += LANES) {
      vec lefts[AT_ONCE];
      UNROLL for (int a = 0; a < AT_ONCE; a++) lefts[a] = load_once(left + (first + a) * width + d);
      UNROLL for (int b = 0; b < B; b++) {
        vec value = load_once(right[b] + d);
        UNROLL for (int a = 0; a < AT_ONCE; a++) sums[a][b] += lefts[a] * value;
      }
    }
    UNROLL for (int a = 0; a < AT_ONCE; a++) UNROLL for (int b = 0; b < B; b++) out[(first + a) * B + b] = sum(sums[a][b]);
  }
}

// The read and its backward take this many tokens at a time: few enough to stay in cache, enough to reuse the weight.
constexpr int BLOCK = LANES == 16 ? 16 : 8;
// Products over the streams work on TILE of them at a time.
constexpr int TILE = 4;

// TERMS consecutive numbers, over and over.
template <int TERMS>
INLINE vec repeated(const float* from) {
  if (TERMS == 1) return splat(*from);
  typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
  uint64_t pair;
  memcpy(&pair, from, sizeof pair);
  return (vec)(pair + pairs{});
}

// sums += a [ROWS, steps * TERMS] times b [steps, VECTORS * LANES], in which TERMS neighbouring lanes share a column.
template <int TERMS = 1, int ROWS, int VECTORS>
INLINE void accumulate(vec (&sums)[ROWS][VECTORS], Matrix a, const float* b, int64_t b_stride, int64_t steps,
                       Upcoming& next) {
  for (int64_t k = 0; k < steps; k++, a.data += TERMS * a.column_stride, b += b_stride) {
    vec row[VECTORS];
    next.fetch();
    UNROLL for (int v = 0; v < VECTORS; v++) row[v] = load_once(b + v * LANES);
    UNROLL for (int t = 0; t < ROWS; t++) {
      const vec factor = repeated<TERMS>(a.data + t * a.row_stride);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] += factor * row[v];
    }
  }
}

// The same, added to `rows` rows of c, in whole tiles. The rows of b and of c are `stride` apart.
template <int TERMS, int ROWS, int VECTORS>
INLINE void add_columns(float* c, Matrix a, const float* b, int64_t rows, int64_t steps, int64_t stride, Upcoming& next) {
  for (int64_t row = 0; row < rows; row += ROWS, c += ROWS * stride) {
    vec sums[ROWS][VECTORS] = {};
    accumulate<TERMS>(sums, a.from(row, 0), b, stride, steps, next);
    UNROLL for (int t = 0; t < ROWS; t++) UNROLL for (int v = 0; v < VECTORS; v++)
      store(c + t * stride + v * LANES, load(c + t * stride + v * LANES) + sums[t][v]);
  }
}

// c [tokens, columns] += x [tokens, depth] times a narrow matrix, which comes as [depth / 2, columns / 2, 2].
// Even and odd terms are summed in lanes of their own, so that 24 outputs fill whole vectors of 16 too.
__attribute__((noinline)) static void add_projection(float* c, const float* x, int64_t x_stride, const float* b, int64_t tokens,
                                                     int64_t depth, int64_t columns, Upcoming next) {
  const Matrix a = {x, x_stride, 1};
  for (int64_t done = 0, vectors; done < columns; done += vectors * LANES) {
    const int64_t left = (columns - done) / LANES;
    vectors = left == 4 ? 2 : smaller(left, 3);
    if (vectors == 3) add_columns<2, TILE, 3>(c + done, a, b + done, tokens, depth / 2, columns, next);
    else if (vectors == 2) add_columns<2, TILE, 2>(c + done, a, b + done, tokens, depth / 2, columns, next);
    else add_columns<2, TILE, 1>(c + done, a, b + done, tokens, depth / 2, columns, next);
  }
}

// PAIR columns of `rows` rows, side by side. Rows a power of two apart would evict each other before their next use.
INLINE void copy_strip(float* __restrict strip, const float* from, int64_t rows, int64_t stride) {
  for (int64_t row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < 2; v++) store(strip + row * PAIR + v * LANES, load(from + row * stride + v * LANES));
}

// c [length / PAIR, rows, PAIR] += g [tokens, rows], transposed, times x [tokens, length]. `rows` is a multiple of TALL,
// and `tokens` at most BLOCK.
__attribute__((noinline)) static void add_outer_products(float* c, const float* g, const float* x, int64_t tokens,
                                                         int64_t rows, int64_t length, Upcoming next) {
  alignas(64) float strip[BLOCK * PAIR];
  for (int64_t d = 0; d < length; d += PAIR) {
    copy_strip(strip, x + d, tokens, length);
    add_columns<1, TALL, 2>(c + d * rows, {g, 1, rows}, strip, rows, tokens, PAIR, next);
  }
}
