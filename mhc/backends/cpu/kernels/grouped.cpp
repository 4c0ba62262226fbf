// Matrix products for all experts in one call. Threads share out the results' rows, not each small product.
#include "rows.h"

// A tile of the result is TALL rows of two vectors: 12 sums, which fit 16 registers, or 24 for 32 registers.
constexpr int TALL = LANES == 16 ? 12 : 6;
// The right side is copied in blocks that fit the second-level cache, and a strip of the left fits the first.
constexpr int DEPTH = 256, WIDE = 256;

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
      for (int64_t k = 0; k < depth; k++)
        UNROLL for (int i = 0; i < AT_ONCE; i++) to[k * PANEL + i] = from[i * m.column_stride + k];
    }
  }
  for (int64_t c = whole; c < columns; c++)
    for (int64_t k = 0; k < depth; k++) panels[whole * depth + k * PANEL + c - whole] = *m.from(k, c).data;
}

// out [ROWS, PAIR] = (or +=) a [ROWS, depth] times a panel.
template <int ROWS>
static void tile(Matrix a, const float* panel, int64_t depth, float* out, int64_t stride, bool add) {
  vec sums[ROWS][2] = {};
#pragma GCC unroll 12
  for (int i = 0; i < ROWS; i++) __builtin_prefetch(out + i * stride, 1);
  for (int64_t k = 0; k < depth; k++, panel += PAIR, a.data += a.column_stride) {
    vec low = load(panel), high = load(panel + LANES);
#pragma GCC unroll 12
    for (int i = 0; i < ROWS; i++) {
      sums[i][0] += a.data[i * a.row_stride] * low;
      sums[i][1] += a.data[i * a.row_stride] * high;
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < ROWS; i++, out += stride)
    UNROLL for (int v = 0; v < 2; v++) store(out + v * LANES, add ? load(out + v * LANES) + sums[i][v] : sums[i][v]);
}

// The same for up to TALL rows and PAIR columns.
static void any_tile(Matrix a, const float* panel, int64_t rows, int64_t depth, int64_t columns, float* out,
                     int64_t stride, bool add) {
  if (columns < PAIR) {
    float whole[TALL * PAIR];
    any_tile(a, panel, rows, depth, PAIR, whole, PAIR, false);
    for (int64_t i = 0; i < rows; i++)
      for (int64_t c = 0; c < columns; c++) out[i * stride + c] = whole[i * PAIR + c] + (add ? out[i * stride + c] : 0);
    return;
  }
  for (int64_t done = 0, step; done < rows; done += step) {
    step = rows == TALL ? TALL : rows - done >= 3 ? 3 : 1;
    auto multiply = step == TALL ? tile<TALL> : step == 3 ? tile<3> : tile<1>;
    multiply(a.from(done, 0), panel, depth, out + done * stride, stride, add);
  }
}

class Multiplier {
  static constexpr int STRIPS = 48;  // rows of a transposed left side that are copied at a time
  Buffer<float> panels, strips;

 public:
  Multiplier(int64_t deepest, int64_t columns)
      : panels(smaller(deepest, DEPTH) * smaller(padded(columns), WIDE)), strips(smaller(deepest, DEPTH) * STRIPS) {}

  // out [rows, columns] = a [rows, depth] times b [depth, columns]. No result depends on how rows are shared out.
  void multiply(Matrix a, Matrix b, int64_t rows, int64_t depth, int64_t columns, float* out) {
    if (depth == 0) memset(out, 0, rows * columns * sizeof(float));
    if (depth == 0 || rows == 0) return;
    const int64_t cuts = round_up(depth, DEPTH) / DEPTH, step = round_up(depth, cuts) / cuts;
    for (int64_t column = 0; column < columns; column += WIDE) {
      for (int64_t k = 0; k < depth; k += step) {
        const int64_t deep = smaller(step, depth - k), wide = smaller(WIDE, columns - column);
        pack<PAIR>(b.from(k, column), deep, wide, panels);
        for (int64_t row = 0; row < rows; row += TALL) {
          Matrix strip = a.from(row, k);
          if (a.column_stride != 1) {
            if (row % STRIPS == 0) pack<TALL>(strip.transposed(), deep, smaller(STRIPS, rows - row), strips);
            strip = {strips + row % STRIPS * deep, 1, TALL};
          }
          for (int64_t c = 0; c < wide; c += PAIR)
            any_tile(strip, panels + c * deep, smaller(TALL, rows - row), deep, smaller(PAIR, wide - c),
                     out + row * columns + column + c, columns, k > 0);
        }
      }
    }
  }
};

// Each expert's rows [count, depth] times its matrix [depth, columns], which may be stored transposed.
extern "C" void grouped_mm(int64_t threads, int64_t experts, int64_t total, int64_t depth, int64_t columns,
                           int64_t transposed, const float* rows, const float* matrices, const int32_t* counts,
                           float* out) {
  int64_t kept = 0;
  for (int64_t e = 0; e < experts; e++) kept += counts[e];
  memset(out + kept * columns, 0, (total - kept) * columns * sizeof(float));
  in_parts(threads, kept, [&](int64_t, int64_t begin, int64_t end) {
    Multiplier multiplier(depth, columns);
    for (int64_t e = 0, first = 0; e < experts; first += counts[e++]) {
      const int64_t count = smaller(first + counts[e], end) - begin;
      if (count <= 0) continue;
      const Matrix matrix = {matrices + e * depth * columns, transposed ? 1 : columns, transposed ? depth : 1};
      multiplier.multiply({rows + begin * depth, depth, 1}, matrix, count, depth, columns, out + begin * columns);
      begin += count;
    }
  });
}

// For each expert, its rows of left [count, height], transposed, times its rows of right [count, columns].
extern "C" void grouped_mm_weight(int64_t threads, int64_t experts, int64_t height, int64_t columns, const float* left,
                                  const float* right, const int32_t* counts, float* out) {
  // A row of an expert's result costs its count, and a little for being written. Threads get equal costs.
  constexpr int WRITING = 8;
  int64_t cost = 0;
  for (int64_t e = 0; e < experts; e++) cost += height * (counts[e] + WRITING);
  in_parts(threads, cost, [&](int64_t, int64_t begin, int64_t end) {
    Multiplier multiplier(DEPTH, columns);
    for (int64_t e = 0, first = 0; e < experts; first += counts[e++]) {
      const int64_t each = counts[e] + WRITING, before = height * (first + e * WRITING);
      auto row_at = [&](int64_t spent) { return spent < before ? 0 : smaller((spent - before) / each, height); };
      const int64_t top = row_at(begin);
      multiplier.multiply({left + first * height + top, 1, height}, {right + first * columns, columns, 1},
                          row_at(end) - top, counts[e], columns, out + (e * height + top) * columns);
    }
  });
}
