// The connection and Sinkhorn, for STREAMS streams. Shapes and formulas are those of the portable back end.
#include "writing.h"

// The read takes the weight in pieces of this depth, which fit in the first-level cache.
constexpr int DEPTH = 128;

extern "C" void sinkhorn(int64_t threads, int64_t tokens, int64_t iters, float eps, const float* logits,
                         const float* grad, float* out) {  // With `grad`, `out` is the logits' gradient.
  in_parts(threads, round_up(tokens, LANES) / LANES, [&](int64_t, int64_t begin, int64_t end) {
    Sinkhorn rounds(iters, eps, grad);
    vec in[N * N], result[N * N];
    for (int64_t first = begin * LANES; first < end * LANES; first += LANES) {
      int64_t count = smaller(LANES, tokens - first);
      to_lanes(logits + first * N * N, N * N, count, in);
      rounds.forward(in, result);
      if (grad) {
        to_lanes(grad + first * N * N, N * N, count, result);
        rounds.backward(result);
      }
      from_lanes(result, N * N, count, out + first * N * N);
    }
  });
}

// Given y, each block of tokens is first written, and then read while it is in cache. Given `last_pre`, h is read
// with that, and this connection's goes to `own_pre`.
extern "C" void write_read(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, Dtype y_dtype, Kind kind,
                           int64_t rows, int64_t iters, float eps, float norm_eps, const void* x, const void* y,
                           const float* last_post, const float* last_res, const float* last_pre, const float* weight,
                           const float* bias, const float* scale, void* written, void* h, float* own_pre, float* post,
                           float* res, float* z, float* inv_rms) {
  const int64_t width = padded(dim), length = N * width, columns = round_up(2 * rows, LANES);
  const int64_t most = smaller(BLOCK, round_up(tokens, TILE)), item = item_size(dtype);
  const int64_t step = 2 * TILE * item / (round_up(columns, 3 * LANES) / (3 * LANES));
  Buffer<float> transposed(length / 2 * columns);
  in_parts(threads, N, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++)
      for (int64_t d = 0; d < dim; d += 2)
        for (int64_t r = 0; r < rows; r++) {
          float* to = transposed + (i * width + d) / 2 * columns + 2 * r;
          const float* from = weight + (r * N + i) * dim + d;
          to[0] = from[0], to[1] = d + 1 < dim ? from[1] : 0;
        }
  });

  in_parts(threads, round_up(tokens, BLOCK) / BLOCK, [&](int64_t, int64_t begin, int64_t end) {
    const Write write(dim, dtype, y_dtype, x, y, last_post, last_res, written);
    Rows xs(y ? written : x, dtype, dim, most * N, tokens % TILE), hs(h, dtype, dim, 1);
    Coefficients found({kind, rows, iters, eps, bias, scale}, false);
    Buffer<float> product(BLOCK * columns);
    for (int64_t first = begin * BLOCK; first < end * BLOCK; first += BLOCK) {
      const int64_t count = smaller(BLOCK, tokens - first), tiled = round_up(count, TILE);
      if (y) write.tokens(first, first + count);
      const float* v = xs.read(first * N, count * N, (tiled - count) * N);
      for (int64_t t = 0; t < count; t++)
        inv_rms[first + t] = 1 / __builtin_sqrtf(dot(v + t * length, v + t * length, length) / (N * dim) + norm_eps);

      memset(product, 0, BLOCK * columns * sizeof(float));
      for (int64_t k = 0; k < length; k += DEPTH) {
        const int64_t ahead = k * BLOCK * item, lines = DEPTH * BLOCK * item / N / 64;
        Upcoming next = {write.xs.address((first + BLOCK) * N) + ahead, hs.address(first) + ahead / N, step, step / N};
        if (y) next.second = xs.address((first + BLOCK) * N) + ahead, next.second_step = step;
        if (y) fetch_lines(hs.address(first) + ahead / N, lines), fetch_lines(write.ys.address(first + BLOCK) + ahead / N, lines);
        add_projection(product, v + k, length, transposed + k / 2 * columns, tiled, smaller(DEPTH, length - k), columns, next);
      }
      for (int64_t t = 0; t < count; t++)
        for (int64_t r = 0; r < rows; r++) {
          const float* halves = product + t * columns + 2 * r;
          z[(first + t) * rows + r] = (halves[0] + halves[1]) * inv_rms[first + t];
        }

      for (int64_t group = first; group < first + count; group += LANES) {
        const int64_t lanes = smaller(LANES, tokens - group);
        float lanes_pre[LANES * N];
        const float* pre = last_pre ? last_pre + group * N : lanes_pre;
        found.forward(z + group * rows, lanes);
        from_lanes(found.pre, N, lanes, last_pre ? own_pre + group * N : lanes_pre);
        from_lanes(found.post, N, lanes, post + group * N);
        from_lanes(found.res, N * N, lanes, res + group * N * N);
        for (int64_t t = 0; t < lanes; t++) {
          const float* streams[N];
          point_at(streams, v + (group - first + t) * length, width);
          mix<N, 1>(streams, pre + t * N, hs.start(group + t), width, {(char*)v, (char*)v, 0, 0});
          hs.finish(group + t, 1);
        }
      }
    }
  });
}

// What one token's dx takes from each row: dx[i] = pre[i] * dh + norm * x[i] + sum_j res[i, j] * dmixed[j].
struct Factors {
  float pre[N], res[N * N], norm;
};

// dx for TILE tokens: that sum, plus dproduct times the weight, which comes as [length / PAIR, rows, PAIR].
static void streams_gradient(float* dx, const float* x, const float* dh, const float* dmixed, const Factors* factors,
                             Matrix dproduct, const float* panels, int64_t rows, int64_t width, Upcoming next) {
  alignas(64) float strip[TILE * N * PAIR];
  for (int64_t d = 0; d < width; d += PAIR) {
    copy_strip(strip, dmixed + d, TILE * N, width);
    for (int i = 0; i < N; i++, panels += rows * PAIR) {
      vec sums[TILE][2] = {};
      accumulate(sums, dproduct, panels, PAIR, rows, next);
      UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < 2; v++) {
        const int64_t at = d + v * LANES;
        sums[t][v] += factors[t].pre[i] * load(dh + t * width + at);
        sums[t][v] += factors[t].norm * load(x + (t * N + i) * width + at);
      }
      for (int j = 0; j < N; j++) UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < 2; v++)
        sums[t][v] += factors[t].res[i * N + j] * load(strip + (t * N + j) * PAIR + v * LANES);
      UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < 2; v++)
        store(dx + (t * N + i) * width + d + v * LANES, sums[t][v]);
    }
  }
}

// x is the streams that were read. `dres` and `dmixed` may be null, and so may y and `last_pre` with their fellows.
extern "C" void write_read_backward(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, Dtype y_dtype, Kind kind,
                                    int64_t rows, int64_t iters, float eps, const void* x, const void* y,
                                    const float* last_post, const float* last_pre, const float* weight,
                                    const float* bias, const float* scale, const float* z, const float* inv_rms,
                                    const void* dh, const float* dpre, const float* dpost, const float* dres,
                                    const void* dmixed, void* dx, float* dweight, float* dbias, float* dscale, void* dy,
                                    float* dlast_post, float* dlast_pre) {
  const int64_t width = padded(dim), length = N * width, columns = round_up(rows, TALL);
  const int64_t blocks = round_up(tokens, BLOCK) / BLOCK, parts = smaller(threads, blocks);
  const int64_t most = smaller(BLOCK, round_up(tokens, TILE)), item = item_size(dtype);
  Buffer<float> panels(rows * length);
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = 0; i < N; i++)
      for (int64_t d = 0; d < dim; d += PAIR)
        memcpy(panels + ((d / PAIR * N + i) * rows + r) * PAIR, weight + (r * N + i) * dim + d, 4 * smaller(PAIR, dim - d));
  // Each part sums its own tokens' share: dweight; dlogits; dlogits * z.
  Buffer<float> weight_sums((parts ? parts : 1) * columns * length);
  Buffer<vec> bias_sums(parts * rows), scale_sums(parts * rows);

  in_parts(threads, blocks, [&](int64_t part, int64_t begin, int64_t end) {
    Rows xs(x, dtype, dim, most * N, tokens % TILE), dmixeds(dmixed, dtype, dim, most * N, tokens % TILE);
    Rows dxs(dx, dtype, dim, most * N, tokens % TILE), dhs(dh, dtype, dim, most, tokens % TILE);
    Coefficients found({kind, rows, iters, eps, bias, scale}, true);
    const MixingGradients<1> write_gradients(dim, dtype, y_dtype, dx, y, last_post, dy, dlast_post);
    Buffer<float> dproduct(BLOCK * columns);
    Buffer<Factors> factors(BLOCK);
    for (int64_t first = begin * BLOCK; first < end * BLOCK; first += BLOCK) {
      const int64_t count = smaller(BLOCK, tokens - first), spare = round_up(count, TILE) - count;
      const float *v = xs.read(first * N, count * N, spare * N), *g = dmixeds.read(first * N, count * N, spare * N);
      const float* dhv = dhs.read(first, count, spare);

      for (int64_t group = first; group < first + count; group += LANES) {
        const int64_t lanes = smaller(LANES, tokens - group);
        vec dpre_lanes[N] = {}, dpost_lanes[N], dres_lanes[N * N];
        to_lanes(dpost + group * N, N, lanes, dpost_lanes);
        to_lanes(dres ? dres + group * N * N : dres, N * N, dres ? lanes : 0, dres_lanes);
        for (int64_t lane = 0, t = group - first; lane < lanes; lane++, t++) {
          const float* grads[N + 1];
          float along[N][N + 1];
          point_at(grads, g + t * length, width);
          grads[N] = dhv + t * width;
          if (y) write_gradients.fetch(first + t);
          dots<N, N + 1>(v + t * length, grads, along[0], width);
          for (int i = 0; i < N; i++) {
            dpre_lanes[i][lane] = along[i][N];
            for (int j = 0; j < N; j++) dres_lanes[i * N + j][lane] += along[i][j];
          }
        }
        found.forward(z + group * rows, lanes);
        if (last_pre) {
          from_lanes(dpre_lanes, N, lanes, dlast_pre + group * N);
          to_lanes(dpre + group * N, N, lanes, dpre_lanes);
          to_lanes(last_pre + group * N, N, lanes, found.pre);
        }
        found.backward(dpre_lanes, dpost_lanes, dres_lanes);

        vec inverse, through_norm = {};
        to_lanes(inv_rms + group, 1, lanes, &inverse);
        for (int64_t r = 0; r < rows; r++) {
          bias_sums[part * rows + r] += found.dlogits[r];
          scale_sums[part * rows + r] += found.dlogits[r] * found.z[r];
          vec grad = found.dlogits[r] * scale[Mixing::part(r)] * inverse;
          through_norm -= grad * found.z[r] * inverse;
          for (int lane = 0; lane < LANES; lane++) dproduct[(group - first + lane) * columns + r] = grad[lane];
        }
        for (int lane = 0; lane < LANES; lane++) {
          Factors& token = factors[group - first + lane];
          for (int i = 0; i < N; i++) token.pre[i] = found.pre[i][lane];
          for (int i = 0; i < N * N; i++) token.res[i] = found.res[i][lane];
          token.norm = through_norm[lane] / (N * dim);
        }
      }

      const int64_t stretch = TALL * PAIR * item / columns + 1;
      add_outer_products(weight_sums + part * columns * length, dproduct, v, count, columns, length,
                         {dxs.address(first * N), xs.address((first + BLOCK) * N), stretch, stretch});
      float* out = dxs.start(first * N, spare);
      for (int64_t t = 0, step = TILE * PAIR * item / rows + 1; t < count; t += TILE) {
        const int64_t ahead = first + BLOCK + t;
        streams_gradient(out + t * length, v + t * length, dhv + t * width, g + t * length, factors + t,
                         {dproduct + t * columns, columns, 1}, panels, rows, width,
                         {(dmixed ? dmixeds : xs).address(ahead * N), dhs.address(ahead), step, step / N + 1});
      }
      dxs.finish(first * N, count * N, spare);
      if (y) write_gradients.tokens(first, first + count);
    }
  });

  for (int64_t part = 1; part < parts; part++)
    for (int64_t at = 0; at < columns * length; at += LANES)
      store(weight_sums + at, load(weight_sums + at) + load(weight_sums + part * columns * length + at));
  for (int64_t r = 0; r < rows; r++)
    for (int64_t i = 0; i < N; i++)
      for (int64_t d = 0; d < dim; d += PAIR)
        memcpy(dweight + (r * N + i) * dim + d, weight_sums + (i * width + d) * columns + r * PAIR, 4 * smaller(PAIR, dim - d));
  memset(dscale, 0, (Mixing::part(rows - 1) + 1) * sizeof(float));
  for (int64_t r = 0; r < rows; r++) {
    dbias[r] = 0;
    for (int64_t part = 0; part < parts; part++) {
      dbias[r] += sum(bias_sums[part * rows + r]);
      dscale[Mixing::part(r)] += sum(scale_sums[part * rows + r]);
    }
  }
}

extern "C" void write_streams(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, Dtype y_dtype, const void* x,
                              const void* y, const float* post, const float* res, void* out) {
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    Write(dim, dtype, y_dtype, x, y, post, res, out).tokens(begin, end);
  });
}

extern "C" void write_backward(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, Dtype y_dtype,
                               const void* grad, const void* y, const float* post, void* dy, float* dpost) {
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    MixingGradients<1>(dim, dtype, y_dtype, grad, y, post, dy, dpost).tokens(begin, end);
  });
}

extern "C" void mix_backward(int64_t threads, int64_t tokens, int64_t dim, Dtype dtype, const void* grad, const void* x,
                             const float* res, void* dx, float* dres) {
  in_parts(threads, tokens, [&](int64_t, int64_t begin, int64_t end) {
    MixingGradients<N>(dim, dtype, dtype, grad, x, res, dx, dres).tokens(begin, end);
  });
}
