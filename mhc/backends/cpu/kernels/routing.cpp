// Dispatch and combine. Shapes and formulas are those of the portable back end.
#include "rounding.h"

// A stable counting sort. `capacity` is -1 if there is none.
extern "C" void sort_slots(int64_t slots, int64_t rows, int64_t start, int64_t experts, int64_t capacity,
                           const int32_t* expert_idx, int32_t* dest, int32_t* order, int32_t* counts) {
  memset(counts, 0, experts * sizeof(int32_t));
  for (int64_t slot = 0; slot < slots; slot++) {
    int64_t expert = expert_idx[slot] - start;
    bool kept = expert >= 0 && expert < experts && counts[expert] != capacity;
    dest[slot] = kept ? counts[expert]++ : -1;
  }
  Buffer<int64_t> firsts(experts);
  for (int64_t e = 1; e < experts; e++) firsts[e] = firsts[e - 1] + (capacity < 0 ? counts[e - 1] : capacity);
  memset(order, -1, rows * sizeof(int32_t));
  for (int64_t slot = 0; slot < slots; slot++)
    if (dest[slot] >= 0) order[dest[slot] += firsts[expert_idx[slot] - start]] = slot;
}

// Rows that no slot fills are zero.
static void clear_unused(int64_t threads, int64_t count, const int32_t* order, void* rows, int64_t row_bytes) {
  in_parts(threads, count, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++)
      if (order[row] < 0) memset((char*)rows + row * row_bytes, 0, row_bytes);
  });
}

INLINE vec as_fp16(vec x) { return from_fp16(to_fp16(x)); }

static void quantize_static(const float* x, int64_t width, float scale, float offset, uint8_t* codes) {
  const vec factor = as_fp16(splat(scale)), shift = as_fp16(splat(offset));
  for (int64_t d = 0; d < width; d += LANES) {
    vec value = zero_if_nan(as_fp16(as_fp16(as_fp16(load(x + d)) * factor) + shift));
    store_bytes(codes + d, (ivec)(at_least(at_most(value, 127), -128) + ROUNDER));
  }
}

// `scale` has `smoothing_rows` rows, or is one number, with `offset`, for static quantisation.
extern "C" void dispatch(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, int64_t k, int64_t count,
                         int64_t start, Quant quant, int64_t dequantize, int64_t smoothing_rows, const void* x,
                         const int32_t* expert_idx, const int32_t* dest, const int32_t* order, const float* scale,
                         const float* offset, void* rows, float* scales) {
  const int64_t width = padded(dim), row_item = quant == NONE || dequantize ? item_size(dtype) : 1;
  const int64_t row_bytes = dim * row_item;
  clear_unused(threads, count, order, rows, row_bytes);
  if (scales) memset(scales, 0, count * sizeof(float));
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    Buffer<float> smoothed(width), made(width);
    Rows xs(x, dtype, dim, 1), smoothings(scale, FP32, dim, 1), values(made, dtype, dim, 1);
    uint8_t* codes = (uint8_t*)(float*)made;
    for (int64_t t = begin; t < end; t++) {
      const void* row = quant == NONE ? (const char*)x + t * row_bytes : nullptr;
      float row_scale = 0;
      // The divisions hide the wait for the next token, and for the far-apart rows that this one goes to.
      auto fetch = [&](int64_t d) {
        fetch_lines(xs.address(t + 1) + d * item_size(dtype), item_size(dtype));
        for (int64_t slot = t * k; slot < (t + 1) * k; slot++)
          fetch_lines((char*)rows + dest[slot] * row_bytes + d * row_item, row_item);
      };
      for (int64_t slot = t * k; slot < (t + 1) * k; slot++) {
        if (dest[slot] < 0) continue;
        if (!row || smoothing_rows > 1) {  // Otherwise all of a token's rows are the same.
          const float* v = xs.read(t, 1);
          if (smoothing_rows) {
            const float* factors = smoothings.read(smoothing_rows > 1 ? expert_idx[slot] - start : 0, 1);
            for (int64_t d = 0; d < width; d += LANES) store(smoothed + d, load(v + d) * load(factors + d));
            v = smoothed;
          }
          if (quant == INT8_STATIC) quantize_static(v, width, *scale, *offset, codes);
          else row_scale = quantize(v, width, quant, codes, dequantize ? values.start(0) : nullptr, fetch);
          if (dequantize) values.finish(0, 1);
          row = made;
        }
        memcpy((char*)rows + dest[slot] * row_bytes, row, row_bytes);
        if (scales) scales[dest[slot]] = row_scale;
      }
    }
  });
}

extern "C" void combine(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, int64_t k, const void* rows,
                        const int32_t* dest, const float* weights, void* out) {
  const int64_t width = padded(dim), row_bytes = dim * item_size(dtype);
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    Rows sources(rows, dtype, dim, 1), outs(out, dtype, dim, 1);
    for (int64_t t = begin; t < end; t++) {
      float* sums = outs.start(t);
      memset(sums, 0, width * sizeof(float));
      for (int64_t slot = t * k; slot < (t + 1) * k; slot++) {
        if (dest[slot] < 0) continue;
        const float *row = sources.read(dest[slot], 1), weight = weights[slot];
        // Rows lie far apart, where the hardware cannot guess the next.
        const char* next = (const char*)rows + dest[smaller(slot + 2, end * k - 1)] * row_bytes;
        for (int64_t d = 0; d < width; d += LANES) {
          __builtin_prefetch(next + d * item_size(dtype));
          store(sums + d, load(sums + d) + weight * load(row + d));
        }
      }
      outs.finish(t, 1);
    }
  });
}

extern "C" void combine_backward(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, int64_t k, int64_t count,
                                 const void* grad, const void* rows, const int32_t* dest, const float* weights,
                                 void* drows, float* dweights) {
  const int64_t width = padded(dim);
  Buffer<int32_t> order(count);
  memset(order, -1, count * sizeof(int32_t));
  for (int64_t slot = 0; slot < tokens * k; slot++)
    if (dest[slot] >= 0) order[dest[slot]] = slot;
  clear_unused(threads, count, order, drows, dim * item_size(dtype));
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    Rows grads(grad, dtype, dim, 1), sources(rows, dtype, dim, 1), outs(drows, dtype, dim, 1);
    for (int64_t t = begin; t < end; t++) {
      const float* g = grads.read(t, 1);
      for (int64_t slot = t * k; slot < (t + 1) * k; slot++) {
        dweights[slot] = dest[slot] < 0 ? 0 : dot(g, sources.read(dest[slot], 1), width);
        if (dest[slot] < 0) continue;
        float *out = outs.start(dest[slot]), weight = weights[slot];
        for (int64_t d = 0; d < width; d += LANES) store(out + d, weight * load(g + d));
        outs.finish(dest[slot], 1);
      }
    }
  });
}
