// The matmuls of all experts in one call. Threads divide the results' rows, not each small matmul.
#include "matmul.h"

// The right side is copied in blocks that fit the second-level cache, and a strip of the left fits the first.
constexpr int DEPTH = 256, WIDE = 256;

class Multiplier {
  static constexpr int STRIPS = 48;  // rows of a transposed left side that are copied at a time
  Buffer<float> panels, strips;

 public:
  Multiplier(int64_t deepest, int64_t columns)
      : panels(smaller(deepest, DEPTH) * smaller(padded(columns), WIDE)), strips(smaller(deepest, DEPTH) * STRIPS) {}

  // out [rows, columns] = a [rows, depth] times b [depth, columns]. No result depends on how rows are divided.
  void multiply(Matrix a, Matrix b, int64_t rows, int64_t depth, int64_t columns, float* out, int64_t stride,
                bool add = false) {
    for (int64_t row = 0; depth == 0 && !add && row < rows; row++) memset(out + row * stride, 0, columns * sizeof(float));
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
                     out + row * stride + column + c, stride, add || k > 0);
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
      multiplier.multiply({rows + begin * depth, depth, 1}, matrix, count, depth, columns, out + begin * columns, columns);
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
                          row_at(end) - top, counts[e], columns, out + (e * height + top) * columns, columns);
    }
  });
}

// One matmul. Each thread copies all of the right side that it uses, so a wide result is divided by columns.
extern "C" void matmul(int64_t threads, int64_t rows, int64_t depth, int64_t columns, int64_t a_transposed,
                       int64_t b_transposed, int64_t add, const float* a, const float* b, float* out) {
  const Matrix left = {a, a_transposed ? 1 : depth, a_transposed ? rows : 1};
  const Matrix right = {b, b_transposed ? 1 : columns, b_transposed ? depth : 1};
  const bool wide = columns > rows;
  const int64_t size = wide ? columns : rows, unit = wide ? PAIR : TALL;
  in_parts(threads, round_up(size, unit) / unit, [&](int64_t, int64_t begin, int64_t end) {
    const int64_t first = begin * unit, count = smaller(end * unit, size) - first;
    Multiplier multiplier(depth, columns);
    if (wide) multiplier.multiply(left, right.from(0, first), rows, depth, count, out + first, columns, add);
    else multiplier.multiply(left.from(first, 0), right, count, depth, columns, out + first * columns, columns, add);
  });
}
