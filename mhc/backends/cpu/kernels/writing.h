// The write and its gradients, a few tokens at a time, so that a read can do them within its own pass.
#pragma once
#include <initializer_list>

#include "coefficients.h"
#include "products.h"

INLINE void point_at(const float** pointers, const float* streams, int64_t width) {
  UNROLL for (int i = 0; i < N; i++) pointers[i] = streams + i * width;
}

// One thread's share of a write: out[j] = sum_i res[i, j] * x[i] + post[j] * y.
struct Write {
  const int64_t width, step;
  const Rows xs, ys, outs;
  const float *post, *res;

  Write(int64_t dim, Dtype dtype, Dtype y_dtype, const void* x, const void* y, const float* post, const float* res, void* out)
      : width(padded(dim)), step(N * LANES * item_size(dtype) / 2), xs(x, dtype, dim, N), ys(y, y_dtype, dim, 1),
        outs(out, dtype, dim, N), post(post), res(res) {}

  __attribute__((noinline)) void tokens(int64_t begin, int64_t end) const {
    for (int64_t t = begin; t < end; t++) {
      const float* in[N + 1];
      float factors[(N + 1) * N];
      point_at(in, xs.read(t * N, N), width);
      in[N] = ys.read(t, 1);
      memcpy(factors, res + t * N * N, N * N * sizeof(float));
      memcpy(factors + N * N, post + t * N, N * sizeof(float));
      mix<N + 1, N>(in, factors, outs.start(t * N), width, {xs.address((t + 1) * N), outs.address((t + 1) * N), step, step});
      outs.finish(t * N, N);
    }
  }
};

// One thread's share of the gradients of `out[j] = sum_i factors[i, j] * in[i]`, for IN rows a token.
template <int IN>
struct MixingGradients {
  const int64_t width, step;
  const Rows grads, ins, dins;
  const float* factors;
  float* dfactors;

  MixingGradients(int64_t dim, Dtype dtype, Dtype in_dtype, const void* grad, const void* in, const float* factors,
                  void* din, float* dfactors)
      : width(padded(dim)), step(LANES * item_size(dtype) / 2), grads(grad, dtype, dim, N), ins(in, in_dtype, dim, IN),
        dins(din, in_dtype, dim, IN), factors(factors), dfactors(dfactors) {}

  void fetch(int64_t t) const {
    for (const Rows* rows : {&ins, &dins}) fetch_lines(rows->address(t * IN), (rows->address(IN) - rows->address(0)) / 64);
  }

  __attribute__((noinline)) void tokens(int64_t begin, int64_t end) const {
    for (int64_t t = begin; t < end; t++) {
      const float* streams[N];
      point_at(streams, grads.read(t * N, N), width);
      dots<IN, N>(ins.read(t * IN, IN), streams, dfactors + t * IN * N, width);
      mix<N, IN, 1, N>(streams, factors + t * IN * N, dins.start(t * IN), width,
                       {grads.address((t + 1) * N), ins.address((t + 1) * IN), N * step, IN * step});
      dins.finish(t * IN, IN);
    }
  }
};
