// The pieces of an fp32 matmul: packing the right side into panels, and a tile of the result.
#pragma once
#include "rows.h"

// A tile of the result is TALL rows of two vectors: 12 sums, which fit 16 registers, or 24 for 32 registers.
constexpr int TALL = LANES == 16 ? 12 : 6;

struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;  // One of them is 1.

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Copies m [depth, columns] into panels [columns / PANEL, depth, PANEL]. What pads the last panel means nothing.
template <int PANEL>
static void pack(Matrix m, int64_t depth, int64_t columns, float* __restrict panels) {
  const int64_t whole = columns / PANEL * PANEL;
  if (m.column_stride == 1) {
    for (int64_t k = 0; k < depth; k++)
      for (int64_t c = 0; c < whole; c += PANEL)
        memcpy(panels + c * depth + k * PANEL, m.from(k, c).data, PANEL * sizeof(float));
  } else {
    constexpr int AT_ONCE = PANEL % 4 ? 2 : 4;  // Rows a power of two apart would evict each other.
    for (int64_t c = 0; c < whole; c += AT_ONCE) {
      const float* from = m.from(0, c).data;
      float* to = panels + c / PANEL * PANEL * depth + c % PANEL;
      int64_t k = 0;
#ifdef __SSE2__
      for (; AT_ONCE == 4 && k + 4 <= depth; k += 4) {
        __m128 square[4];
        __builtin_prefetch(from + (4 + k / 4 % 4) * m.column_stride + k);
        UNROLL for (int i = 0; i < 4; i++) square[i] = _mm_loadu_ps(from + i * m.column_stride + k);
        _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
        UNROLL for (int i = 0; i < 4; i++) _mm_storeu_ps(to + (k + i) * PANEL, square[i]);
      }
#endif
      for (; k < depth; k++)
        UNROLL for (int i = 0; i < AT_ONCE; i++) to[k * PANEL + i] = from[i * m.column_stride + k];
    }
  }
  for (int64_t c = whole; c < columns; c++)
    for (int64_t k = 0; k < depth; k++) panels[whole * depth + k * PANEL + c - whole] = *m.from(k, c).data;
}

// Memory that is needed after the next few tiles: `runs` stretches of `bytes`, `stride` bytes apart. Each tile fetches a share.
struct Lookahead {
  const void* next;
  int64_t runs, bytes, stride, tiles;

  void fetch() {
    for (int64_t share = (runs + tiles - 1) / tiles; share > 0; share--, runs--, next = (const char*)next + stride)
      fetch_lines((const char*)next, round_up(bytes, 64) / 64);
    tiles -= tiles > 1;
  }
};

// With PAIRED, each 32-bit number holds two bf16 terms of the summed axis.
template <bool PAIRED>
INLINE vec multiply_add(vec sums, vec a, vec b) {
  if (!PAIRED) return sums + a * b;
#if LANES == 16 && defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
  return sums + (vec)((uvec)a << 16) * (vec)((uvec)b << 16) + (vec)((uvec)a >> 16 << 16) * (vec)((uvec)b >> 16 << 16);
#endif
}

// out [ROWS, PAIR] = (or +=) a [ROWS, depth] times a panel.
template <int ROWS, bool PAIRED>
__attribute__((noinline)) static void tile(Matrix a, const float* panel, int64_t depth, float* out, int64_t stride,
                                           bool add) {
  vec sums[ROWS][2] = {};
#pragma GCC unroll 12
  for (int i = 0; i < ROWS; i++) __builtin_prefetch(out + i * stride, 1);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; k++, panel += PAIR, a.data += a.column_stride) {
    vec low = load(panel), high = load(panel + LANES);
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; i++) {
      int32_t bits;  // Not through arithmetic, which could change a pair that looks like a NaN or a denormal.
      memcpy(&bits, a.data + i * a.row_stride, sizeof bits);
      const vec factor = (vec)(bits + ivec{});
      sums[i][0] = multiply_add<PAIRED>(sums[i][0], factor, low);
      sums[i][1] = multiply_add<PAIRED>(sums[i][1], factor, high);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < ROWS; i++, out += stride)
    UNROLL for (int v = 0; v < 2; v++) store(out + v * LANES, add ? load(out + v * LANES) + sums[i][v] : sums[i][v]);
}

// The same for up to TALL rows and PAIR columns.
template <bool PAIRED = false>
static void any_tile(Matrix a, const float* panel, int64_t rows, int64_t depth, int64_t columns, float* out,
                     int64_t stride, bool add) {
  if (columns < PAIR) {
    float whole[TALL * PAIR];
    any_tile<PAIRED>(a, panel, rows, depth, PAIR, whole, PAIR, false);
    for (int64_t i = 0; i < rows; i++, out += stride) {
      if (columns >= LANES) store(out, load(whole + i * PAIR) + (add ? load(out) : vec{}));
      for (int64_t c = columns / LANES * LANES; c < columns; c++) out[c] = whole[i * PAIR + c] + (add ? out[c] : 0);
    }
    return;
  }
  if (rows == TALL) return tile<TALL, PAIRED>(a, panel, depth, out, stride, add);
  // Up to four rows take the time of one, as each sum waits for its last step.
  static constexpr decltype(&tile<1, PAIRED>) SHORT[] = {tile<1, PAIRED>, tile<2, PAIRED>, tile<3, PAIRED>, tile<4, PAIRED>};
  for (int64_t done = 0; done < rows; done += 4)
    SHORT[smaller(rows - done, 4) - 1](a.from(done, 0), panel, depth, out + done * stride, stride, add);
}
