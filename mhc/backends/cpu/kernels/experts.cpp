// SwiGLU. A row of `pre` is read as two rows, gate and up. `limit` is infinite if there is none.
#include "rows.h"

extern "C" void swiglu(int64_t threads, int64_t count, int64_t dim, Dtype dtype, float limit, const void* pre,
                       void* out) {
  const int64_t width = padded(dim);
  in_parts(threads, count, [=](int64_t, int64_t begin, int64_t end) {
    Rows pres(pre, dtype, dim, 2), outs(out, dtype, dim, 1);
    for (int64_t row = begin; row < end; row++) {
      const float* both = pres.read(2 * row, 2);
      float* hidden = outs.start(row);
      for (int64_t d = 0; d < width; d += LANES) {
        vec gate = at_most(load(both + d), limit), up = at_least(at_most(load(both + width + d), limit), -limit);
        store(hidden + d, gate * sigmoid(gate) * up);
      }
      outs.finish(row, 1);
    }
  });
}

extern "C" void swiglu_backward(int64_t threads, int64_t count, int64_t dim, Dtype dtype, float limit, const void* grad,
                                const void* pre, const float* weights, void* dpre, void* out, float* dweights) {
  const int64_t width = padded(dim);
  in_parts(threads, count, [=](int64_t, int64_t begin, int64_t end) {
    Rows grads(grad, dtype, dim, 1), pres(pre, dtype, dim, 2), dpres(dpre, dtype, dim, 2), outs(out, dtype, dim, 1);
    for (int64_t row = begin; row < end; row++) {
      const float *g = grads.read(row, 1), *both = pres.read(2 * row, 2), weight = weights[row];
      float *dboth = dpres.start(2 * row), *weighted = outs.start(row);
      vec along = {};
      for (int64_t d = 0; d < width; d += LANES) {
        vec free_gate = load(both + d), free_up = load(both + width + d), dweighted = load(g + d);
        vec gate = at_most(free_gate, limit), up = at_least(at_most(free_up, limit), -limit);
        vec opening = sigmoid(gate), silu = gate * opening, hidden = silu * up, dhidden = dweighted * weight;
        store(dboth + d, free_gate > limit ? vec{} : dhidden * up * (opening + silu * (1 - opening)));
        store(dboth + width + d, (vec)magnitude(free_up) > limit ? vec{} : dhidden * silu);
        store(weighted + d, hidden * weight);
        along += dweighted * hidden;
      }
      dweights[row] = sum(along);
      dpres.finish(2 * row, 2);
      outs.finish(row, 1);
    }
  });
}
