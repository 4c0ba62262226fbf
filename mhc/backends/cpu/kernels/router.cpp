// The router, a token at a time. Shapes and formulas are those of the portable back end.
#include <math.h>

#include "rows.h"

enum Score : int64_t { SOFTMAX, SIGMOID, SQRT_SOFTPLUS, IDENTITY };
constexpr int64_t OWN_CHOICE = -2;
constexpr int64_t BLOCK = 64;  // Tokens are summed in blocks of this many, so no sum depends on the threads.
constexpr float TINY = 1e-20f, SOFTPLUS_FLOOR = -69.0775528f;
constexpr int32_t TAKEN = INT32_MIN;  // below the rank of any score

INLINE ivec places(int64_t first) {
  ivec lanes;
  UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  return lanes + (int32_t)first;
}

INLINE int32_t highest(ivec x) {
  typedef int32_t quad __attribute__((vector_size(16)));
  quad quads[LANES / 4];
  memcpy(quads, &x, sizeof x);
  UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] = quads[i] > quads[0] ? quads[i] : quads[0];
  int32_t top = quads[0][0];
  UNROLL for (int i = 1; i < 4; i++) top = quads[0][i] > top ? quads[0][i] : top;
  return top;
}

// Whole numbers in the order of a stable sort: the zeros are equal, and a NaN is highest.
INLINE ivec rank(vec x) {
  const ivec bits = (ivec)x;
  return x != x ? INT32_MAX - ivec{} : bits < 0 ? -(bits & INT32_MAX) : bits;
}

// The first place from `begin` to `end` with the highest rank, which is then taken.
INLINE int64_t take_best(int32_t* ranks, int64_t begin, int64_t end) {
  ivec top = TAKEN - ivec{}, where = {};
  for (int64_t e = begin / LANES * LANES; e < end; e += LANES) {
    const ivec place = places(e), own = *(ivec*)(ranks + e);
    const ivec better = (own > top) & (place >= (int32_t)begin) & (place < (int32_t)end);
    top = better ? own : top, where = better ? place : where;
  }
  const int64_t best = -highest(top == highest(top) ? -where : TAKEN - ivec{});
  ranks[best] = TAKEN;
  return best;
}

// log(1 + u) is 2 atanh(u / (2 + u)), whose series is short for u up to 1.
INLINE vec softplus(vec x) {
  const vec u = exponential(x > 0 ? -x : x), s = u / (2 + u), q = s * s;
  vec series = splat(1.0f / 15);
  UNROLL for (int n = 13; n > 0; n -= 2) series = series * q + 1.0f / n;
  return at_least(x, 0) + 2 * s * series;
}

// One token's rows, padded to whole vectors. The scores and the softmax are 0 in the padding.
struct Token {
  const int64_t experts, width;
  Buffer<float> logits, scores, softmax;
  float logsumexp = 0, total = 0;  // `total` is that of the scores.

  explicit Token(int64_t experts)
      : experts(experts), width(round_up(experts, LANES)), logits(width), scores(width), softmax(width) {
    for (int64_t e = experts; e < width; e++) logits[e] = -INFINITY;
  }

  __attribute__((always_inline)) void read(const float* row, Score score, bool with_logsumexp) {
    memcpy(logits, row, experts * sizeof(float));
    if (score == SOFTMAX || with_logsumexp) {
      vec top = load(logits), sums = {};
      for (int64_t e = LANES; e < width; e += LANES) top = load(logits + e) > top ? load(logits + e) : top;
      top = greatest(top);
      for (int64_t e = 0; e < width; e += LANES) {
        const vec power = exponential(load(logits + e) - top);
        store(softmax + e, power), sums += power;
      }
      const float powers = sum(sums);
      for (int64_t e = 0; e < width; e += LANES) store(softmax + e, load(softmax + e) / powers);
      if (with_logsumexp) logsumexp = top[0] + logf(powers);
    }
    vec sums = {};
    for (int64_t e = 0; e < width; e += LANES) {
      vec s = load((score == SOFTMAX ? softmax : logits) + e);
      if (score == SIGMOID) s = sigmoid(s);
      if (score == SQRT_SOFTPLUS) {
        s = at_least(softplus(s), 1e-30f);
        UNROLL for (int lane = 0; lane < LANES; lane++) s[lane] = sqrtf(s[lane]);
      }
      s = places(e) < (int32_t)experts ? s : vec{};
      store(scores + e, s), sums += s;
    }
    total = sum(sums) + TINY;
  }
};

INLINE void rank_all(const float* values, int64_t count, int32_t* ranks) {
  for (int64_t e = 0; e < count; e += LANES) *(ivec*)(ranks + e) = rank(load(values + e));
}

// Sets the biased scores to -inf outside the `keep` best groups. `merits` and `ranks` are scratch memory.
static void shut_groups(float* biased, int64_t experts, int64_t groups, int64_t keep, float* merits, int32_t* ranks) {
  const int64_t size = experts / groups;
  rank_all(biased, experts, ranks);
  for (int64_t g = 0; g < groups; g++) {
    merits[g] = biased[take_best(ranks, g * size, (g + 1) * size)];
    if (size > 1) merits[g] += biased[take_best(ranks, g * size, (g + 1) * size)];
  }
  rank_all(merits, groups, ranks);
  for (int64_t j = 0; j < keep; j++) take_best(ranks, 0, groups);
  for (int64_t g = 0; g < groups; g++)
    for (int64_t e = g * size; ranks[g] != TAKEN && e < (g + 1) * size; e++) biased[e] = -INFINITY;
}

// What each block of a sequence adds up over its real tokens.
struct Sums {
  const int64_t width;
  Buffer<int32_t> slots, tokens;
  Buffer<float> probabilities, squares;

  Sums(int64_t blocks, int64_t width)
      : width(width), slots(blocks * width), tokens(blocks), probabilities(blocks * width), squares(blocks) {}
};

// The counts, the loss and the slopes, from the sums of each sequence's `blocks` blocks.
static void finish(Sums& sums, int64_t sequences, int64_t blocks, int64_t experts, float balance, float z,
                   int64_t* counts, float* loss, float* slopes) {
  Buffer<int64_t> lengths(sequences);
  double tokens = 0, filled = 0, squares = 0, total = 0;
  for (int64_t b = 0; b < sequences * blocks; b++) lengths[b / blocks] += sums.tokens[b], squares += sums.squares[b];
  for (int64_t s = 0; s < sequences; s++) tokens += lengths[s], filled += lengths[s] > 0;
  memset(counts, 0, experts * sizeof(int64_t));
  memset(slopes, 0, sequences * (experts + 1) * sizeof(float));
  for (int64_t s = 0; s < sequences; s++) {
    if (!lengths[s]) continue;
    int32_t* slots = sums.slots + s * blocks * sums.width;
    float *probabilities = sums.probabilities + s * blocks * sums.width, *slope = slopes + s * (experts + 1);
    for (int64_t at = sums.width; at < blocks * sums.width; at += sums.width)
      for (int64_t e = 0; e < experts; e++) slots[e] += slots[at + e], probabilities[e] += probabilities[at + e];
    double all_slots = 0;
    for (int64_t e = 0; e < experts; e++) counts[e] += slots[e], all_slots += slots[e];
    const double factor = (double)balance * experts / (fmax(all_slots, 1) * lengths[s] * filled);
    for (int64_t e = 0; e < experts; e++) slope[e] = factor * slots[e], total += factor * slots[e] * probabilities[e];
  }
  for (int64_t s = 0; s < sequences; s++) slopes[s * (experts + 1) + experts] = z / fmax(tokens, 1);
  *loss = total + z * squares / fmax(tokens, 1);
}

extern "C" void route(int64_t threads, int64_t sequences, int64_t length, int64_t experts, int64_t k, int64_t score,
                      int64_t renormalize, float scale, float balance, float z, int64_t groups, int64_t keep,
                      const float* logits, const float* bias, const void* real, const void* given, float* weights,
                      float* scores, float* loss, void* chosen, void* counts, float* slopes) {
  const int64_t width = round_up(experts, LANES), blocks = (length + BLOCK - 1) / BLOCK;
  Sums sums(sequences * blocks, width);
  Buffer<float> padded_bias(width);
  memcpy(padded_bias, bias, experts * sizeof(float));
  in_parts(threads, sequences * blocks, [&](int64_t, int64_t begin, int64_t end) {
    Token token(experts);
    Buffer<float> biased(width), merits(width);
    Buffer<int32_t> ranks(width);
    for (int64_t b = begin; b < end; b++) {
      const int64_t start = b / blocks * length, first = start + b % blocks * BLOCK;
      for (int64_t t = first; t < smaller(first + BLOCK, start + length); t++) {
        const bool counted = ((const bool*)real)[t];
        token.read(logits + t * experts, (Score)score, z != 0);
        memcpy(scores + t * experts, token.scores, experts * sizeof(float));
        for (int64_t e = 0; e < width; e += LANES) store(biased + e, load(token.scores + e) + load(padded_bias + e));
        if (keep < groups) shut_groups(biased, experts, groups, keep, merits, ranks);
        rank_all(biased, experts, ranks);

        float total = 0;
        for (int64_t slot = t * k; slot < (t + 1) * k; slot++) {
          const int64_t own = take_best(ranks, 0, experts), asked = given ? ((const int64_t*)given)[slot] : OWN_CHOICE;
          const int64_t expert = asked == OWN_CHOICE ? own : asked;
          const bool used = counted && expert >= 0 && expert < experts;
          ((int64_t*)chosen)[slot] = used ? expert : -1;
          total += weights[slot] = used ? token.scores[expert] : 0;
          if (used) sums.slots[b * width + expert]++;
        }
        const float divisor = renormalize ? total + TINY : 1;
        for (int64_t slot = t * k; slot < (t + 1) * k; slot++) weights[slot] = weights[slot] / divisor * scale;

        if (!counted) continue;
        sums.tokens[b]++, sums.squares[b] += token.logsumexp * token.logsumexp;
        float* probabilities = sums.probabilities + b * width;
        for (int64_t e = 0; balance != 0 && e < width; e += LANES)
          store(probabilities + e, load(probabilities + e) + load(token.scores + e) / token.total);
      }
    }
  });
  finish(sums, sequences, blocks, experts, balance, z, (int64_t*)counts, loss, slopes);
}

INLINE float dot_vectors(const float* a, const float* b, int64_t width) {
  vec sums = {};
  for (int64_t e = 0; e < width; e += LANES) sums += load(a + e) * load(b + e);
  return sum(sums);
}

extern "C" void route_backward(int64_t threads, int64_t sequences, int64_t length, int64_t experts, int64_t k,
                               int64_t score, int64_t renormalize, float scale, float balance, float z,
                               int64_t constant_total, const float* dweights, const float* dscores, const float* dloss,
                               const float* logits, const void* real, const void* chosen, const float* slopes,
                               float* dlogits) {
  const int64_t width = round_up(experts, LANES);
  in_parts(threads, sequences * length, [&](int64_t, int64_t begin, int64_t end) {
    Token token(experts);
    Buffer<float> grad(width), slope(width);
    for (int64_t t = begin; t < end; t++) {
      const bool in_loss = dloss && ((const bool*)real)[t];
      const float* own_slopes = slopes + t / length * (experts + 1);
      token.read(logits + t * experts, (Score)score, in_loss && z != 0);
      if (t == begin || t % length == 0) memcpy(slope, own_slopes, experts * sizeof(float));
      memset(grad, 0, width * sizeof(float));
      if (dscores) memcpy(grad, dscores + t * experts, experts * sizeof(float));

      const int64_t* ids = (const int64_t*)chosen + t * k;
      float total = 0, along = 0;
      for (int64_t j = 0; j < k; j++)
        if (ids[j] >= 0) total += token.scores[ids[j]], along += dweights[t * k + j] * token.scores[ids[j]];
      total = renormalize ? total + TINY : 1;
      along = renormalize && !constant_total ? along / total : 0;
      for (int64_t j = 0; j < k; j++)
        if (ids[j] >= 0) grad[ids[j]] += scale * (dweights[t * k + j] - along) / total;

      if (in_loss && balance != 0) {
        const float mean = dot_vectors(slope, token.scores, width) / token.total;
        for (int64_t e = 0; e < width; e += LANES)
          store(grad + e, load(grad + e) + *dloss * (load(slope + e) - mean) / token.total);
      }
      const float mean = score == SOFTMAX ? dot_vectors(grad, token.scores, width) : 0;
      for (int64_t e = 0; e < width; e += LANES) {
        const vec s = load(token.scores + e), logit = load(token.logits + e);
        vec g = load(grad + e);
        if (score == SOFTMAX) g = s * (g - mean);
        if (score == SIGMOID) g *= s * (1 - s);
        if (score == SQRT_SOFTPLUS) g *= logit < SOFTPLUS_FLOOR ? vec{} : sigmoid(logit) / (2 * s);
        if (in_loss && z != 0) g += 2 * *dloss * own_slopes[experts] * token.logsumexp * load(token.softmax + e);
        store(grad + e, g);
      }
      memcpy(dlogits + t * experts, grad, experts * sizeof(float));
    }
  });
}
