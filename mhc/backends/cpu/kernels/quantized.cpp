// Grouped matmuls on int8 or fp8 codes. Shapes and formulas are those of the portable back end.
//
// A 32-bit lane holds TERMS consecutive terms of the summed axis. An expert's weight is kept as bytes, in panels of
// PAIR columns: [columns / PAIR, depth / TERMS, PAIR, TERMS], padded with zeros.
#include "matmul.h"
#include "rounding.h"

#ifndef INT8_TERMS  // Set it to try either form on any CPU.
#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define INT8_TERMS 4
#else
#define INT8_TERMS 2
#endif
#endif

struct Fp8 {
  static constexpr int TERMS = 1, SHIFT = 0;
  static constexpr Quant QUANT = FP8;

  INLINE ivec lanes(const uint8_t* codes) {
    bytes packed;
    memcpy(&packed, codes, sizeof packed);
    return (ivec)from_fp8(__builtin_convertvector(packed, ivec));
  }
  INLINE ivec dot(ivec sums, ivec left, ivec right) { return (ivec)((vec)sums + (vec)left * (vec)right); }
  INLINE vec value(ivec sums) { return (vec)sums; }
};

// With VNNI, four bytes a lane, of which the left ones must be unsigned. Without, two 16-bit numbers.
struct Int8 {
  static constexpr int TERMS = INT8_TERMS, SHIFT = TERMS == 4 ? (int)0x80808080 : 0;
  static constexpr Quant QUANT = INT8;

  INLINE ivec lanes(const uint8_t* codes) {
    typedef int8_t narrow __attribute__((vector_size(TERMS * LANES)));
    narrow packed;
    memcpy(&packed, codes, sizeof packed);
#if INT8_TERMS == 4
    return (ivec)packed;
#elif LANES == 8 && defined(__AVX2__)
    return (ivec)_mm256_cvtepi8_epi16((__m128i)packed);
#else
    typedef int16_t wide __attribute__((vector_size(4 * LANES)));
    return (ivec) __builtin_convertvector(packed, wide);
#endif
  }

  INLINE ivec dot(ivec sums, ivec left, ivec right) {
#if INT8_TERMS == 4 && LANES == 16 && defined(__AVX512VNNI__)
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)left, (__m512i)right);
#elif INT8_TERMS == 4 && LANES == 8 && defined(__AVXVNNI__)
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)left, (__m256i)right);
#elif INT8_TERMS == 2 && LANES == 16 && defined(__AVX512BW__)
    return sums + (ivec)_mm512_madd_epi16((__m512i)left, (__m512i)right);
#elif INT8_TERMS == 2 && LANES == 8 && defined(__AVX2__)
    sums += (ivec)_mm256_madd_epi16((__m256i)left, (__m256i)right);
    asm("" : "+x"(sums));  // Or GCC puts the additions off, and runs out of registers.
    return sums;
#elif INT8_TERMS == 2 && LANES == 4 && defined(__SSE2__)
    return sums + (ivec)_mm_madd_epi16((__m128i)left, (__m128i)right);
#else
    constexpr int BITS = 32 / TERMS;
    auto term = [](ivec x, int i) { return (ivec)((uvec)x << (i * BITS)) >> (32 - BITS); };
    UNROLL for (int i = 0; i < TERMS; i++) sums += (TERMS == 4 ? term(left, i) & 0xff : term(left, i)) * term(right, i);
    return sums;
#endif
  }

  INLINE vec value(ivec sums) { return __builtin_convertvector(sums, vec); }
};

// PAIR and TERMS, for whoever allocates the panels.
extern "C" void panel_shape(Quant quant, int32_t* shape) { shape[0] = PAIR, shape[1] = quant == INT8 ? Int8::TERMS : 1; }

extern "C" void quantize_rows(int64_t threads, int64_t count, int64_t dim, Dtype dtype, Quant quant, const void* rows,
                              void* codes, float* scales) {
  in_parts(threads, count, [&](int64_t, int64_t begin, int64_t end) {
    Rows values(rows, dtype, dim, 1);
    Buffer<uint8_t> made(padded(dim));
    for (int64_t row = begin; row < end; row++) {
      scales[row] = quantize(values.read(row, 1), padded(dim), quant, made, nullptr, [](int64_t) {});
      memcpy((uint8_t*)codes + row * dim, made, dim);
    }
  });
}

// One expert's matrix, stored [columns, depth].
template <class Format>
static void pack_rows(const Rows& stored, int64_t first, int64_t depth, int64_t columns, uint8_t* panels, float* scales) {
  constexpr int TERMS = Format::TERMS;
  const int64_t deep = round_up(depth, TERMS);
  Buffer<uint8_t> made(padded(depth));
  memset(panels + columns / PAIR * PAIR * deep, 0, (padded(columns) - columns / PAIR * PAIR) * deep);
  for (int64_t c = 0; c < columns; c++) {
    scales[c] = quantize(stored.read(first + c, 1), padded(depth), Format::QUANT, made, nullptr, [](int64_t) {});
    uint8_t* to = panels + c / PAIR * PAIR * deep + c % PAIR * TERMS;
    const uint8_t* from = made;
    for (int64_t k = 0; k < deep; k += TERMS) memcpy(to + k * PAIR, from + k, TERMS);
  }
}

// One expert's matrix, stored [depth, columns].
template <class Format>
static void pack_columns(const Rows& stored, int64_t first, int64_t depth, int64_t columns, uint8_t* panels, float* scales) {
  constexpr int TERMS = Format::TERMS;
  const int64_t deep = round_up(depth, TERMS), width = padded(columns), vectors = width / LANES;
  Buffer<ivec> tops(vectors);
  Buffer<vec> steps(vectors);
  for (int64_t k = 0; k < depth; k++) {
    const float* row = stored.read(first + k, 1);
    for (int64_t v = 0; v < vectors; v++) tops[v] = larger_magnitude(tops[v], load(row + v * LANES));
  }
  for (int64_t v = 0; v < vectors; v++) steps[v] = (vec)tops[v] / largest_code(Format::QUANT);
  memcpy(scales, steps, columns * sizeof(float));
  for (int64_t k = 0; k < depth; k += TERMS) {
    const int64_t terms = smaller(TERMS, depth - k);
    const float* rows = stored.read(first + k, terms);
    for (int64_t c = 0; c < width; c += LANES) {
      uvec joined = {};
      for (int i = 0; i < terms; i++) {
        const vec ratio = in_steps(load(rows + i * width + c), steps[c / LANES], Format::QUANT);
        joined |= (uvec)(to_code(ratio, Format::QUANT) & 0xff) << 8 * i;
      }
      uint8_t* to = panels + c / PAIR * PAIR * deep + k * PAIR + c % PAIR * TERMS;
      const halves pairs = __builtin_convertvector(joined, halves);
      if (TERMS == 1) store_bytes(to, (ivec)joined);
      else memcpy(to, TERMS == 2 ? (const void*)&pairs : &joined, TERMS * LANES);
    }
  }
}

extern "C" void quantize_weight(int64_t threads, int64_t experts, int64_t depth, int64_t columns, int64_t transposed,
                                Dtype dtype, Quant quant, const void* matrices, void* panels, float* scales) {
  const int64_t size = padded(columns) * round_up(depth, quant == INT8 ? Int8::TERMS : 1);
  const auto pack = transposed ? (quant == INT8 ? pack_rows<Int8> : pack_rows<Fp8>)
                               : (quant == INT8 ? pack_columns<Int8> : pack_columns<Fp8>);
  in_parts(threads, experts, [&](int64_t, int64_t begin, int64_t end) {
    Rows stored(matrices, dtype, transposed ? depth : columns, 4);
    for (int64_t e = begin; e < end; e++)
      pack(stored, e * (transposed ? columns : depth), depth, columns, (uint8_t*)panels + e * size, scales + e * columns);
  });
}

// out [TALL, PAIR] = a strip [TALL, stride] times a panel [steps, 2], scaled. The sums start from `start`.
template <class Format>
__attribute__((noinline)) static void quantized_tile(const int32_t* strip, int64_t stride, const ivec* panel, int64_t steps,
                                                     const ivec* start, const float* row_scales,
                                                     const float* column_scales, float* out, int64_t out_stride) {
  ivec sums[TALL][2];
#pragma GCC unroll 12
  for (int i = 0; i < TALL; i++) {
    sums[i][0] = start[0], sums[i][1] = start[1];
    __builtin_prefetch(out + i * out_stride, 1);
  }
  for (const ivec* end = panel + 2 * steps; panel < end; panel += 2, strip++) {
    const ivec low = panel[0], high = panel[1];
#pragma GCC unroll 12
    for (int i = 0; i < TALL; i++) {
      const ivec left = strip[i * stride] + ivec{};
      sums[i][0] = Format::dot(sums[i][0], left, low);
      sums[i][1] = Format::dot(sums[i][1], left, high);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < TALL; i++)
    UNROLL for (int v = 0; v < 2; v++)
      store(out + i * out_stride + v * LANES, Format::value(sums[i][v]) * row_scales[i] * load(column_scales + v * LANES));
}

template <class Format>
class QuantizedMultiplier {
  static constexpr int TERMS = Format::TERMS;
  const int64_t depth, columns, steps, stride, block;  // A block of columns fits the second-level cache.
  Buffer<ivec> panels, starts, strip;
  Buffer<uint8_t> row;
  Buffer<float> column_scales, edge;

  // A shift of the left codes adds a constant to each column's sums, which they start without.
  void load_block(const uint8_t* codes, const float* scales, int64_t wide) {
    memcpy(column_scales, scales, wide * sizeof(float));
    for (int64_t panel = 0; panel * PAIR < wide; panel++) {
      ivec shifts[2] = {};
      for (int64_t at = panel * steps * 2; at < (panel + 1) * steps * 2; at++) {
        panels[at] = Format::lanes(codes + at * LANES * TERMS);
        if (Format::SHIFT) shifts[at % 2] = Format::dot(shifts[at % 2], Format::SHIFT + ivec{}, panels[at]);
      }
      starts[2 * panel] = -shifts[0], starts[2 * panel + 1] = -shifts[1];
    }
  }

  void load_strip(const uint8_t* codes, int64_t tall) {
    for (int64_t i = 0; i < tall; i++) {
      memcpy(row, codes + i * depth, depth);
      for (int64_t k = 0; k < steps; k += LANES)
        strip[(i * stride + k) / LANES] = Format::lanes(row + k * TERMS) ^ Format::SHIFT;
    }
  }

  void store_edge(void* out, Dtype dtype, int64_t first, int64_t tall, int64_t wide) {
    for (int64_t i = 0; i < tall; i++, first += columns) {
      if (dtype == FP32) memcpy((float*)out + first, edge + i * PAIR, wide * sizeof(float));
      for (int64_t c = 0; dtype != FP32 && c < wide; c += LANES)
        store_halves((uint16_t*)out + first + c, load(edge + i * PAIR + c), dtype, smaller(LANES, wide - c));
    }
  }

 public:
  QuantizedMultiplier(int64_t depth, int64_t columns)
      : depth(depth), columns(columns), steps(round_up(depth, TERMS) / TERMS), stride(round_up(steps, LANES) + LANES),
        block(smaller(padded(columns), round_up(65536 / (steps + 1) + 1, PAIR))), panels(block * steps / LANES),
        starts(block / LANES), strip(TALL * stride / LANES), row(stride * TERMS), column_scales(block), edge(TALL * PAIR) {}

  // Rows `begin` to `end`, which are one expert's.
  void multiply(int64_t begin, int64_t end, const uint8_t* codes, const float* scales, const uint8_t* weight,
                const float* weight_scales, void* out, Dtype dtype) {
    for (int64_t column = 0; column < columns; column += block) {
      const int64_t wide = smaller(block, columns - column);
      load_block(weight + column * steps * TERMS, weight_scales + column, wide);
      for (int64_t top = begin; top < end; top += TALL) {
        const int64_t tall = smaller(TALL, end - top);
        float row_scales[TALL] = {};
        memcpy(row_scales, scales + top, tall * sizeof(float));
        load_strip(codes + top * depth, tall);
        for (int64_t c = 0; c < wide; c += PAIR) {
          const int64_t first = top * columns + column + c;
          const bool whole = dtype == FP32 && tall == TALL && c + PAIR <= wide;
          quantized_tile<Format>((int32_t*)(ivec*)strip, stride, panels + c / LANES * steps, steps, starts + c / LANES,
                                 row_scales, column_scales + c, whole ? (float*)out + first : edge, whole ? columns : PAIR);
          if (!whole) store_edge(out, dtype, first, tall, smaller(PAIR, wide - c));
        }
      }
    }
  }
};

extern "C" void quantized_mm(int64_t threads, int64_t experts, int64_t total, int64_t depth, int64_t columns, Dtype dtype,
                             Quant quant, const void* codes, const float* scales, const void* weights,
                             const float* weight_scales, const int32_t* counts, void* out) {
  const int64_t size = padded(columns) * round_up(depth, quant == INT8 ? Int8::TERMS : 1);
  int64_t kept = 0;
  for (int64_t e = 0; e < experts; e++) kept += counts[e];
  memset((char*)out + kept * columns * item_size(dtype), 0, (total - kept) * columns * item_size(dtype));
  in_parts(threads, kept, [&](int64_t, int64_t begin, int64_t end) {
    auto run = [&](auto&& multiplier) {
      for (int64_t e = 0, first = 0; e < experts; first += counts[e++]) {
        const int64_t stop = smaller(first + counts[e], end);
        if (stop <= begin) continue;
        multiplier.multiply(begin, stop, (const uint8_t*)codes, scales, (const uint8_t*)weights + e * size,
                            weight_scales + e * columns, out, dtype);
        begin = stop;
      }
    };
    quant == INT8 ? run(QuantizedMultiplier<Int8>(depth, columns)) : run(QuantizedMultiplier<Fp8>(depth, columns));
  });
}
