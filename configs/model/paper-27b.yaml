# The shape of the 27B model in the mHC paper (arXiv 2512.24880), on this project's plain attention.
# It has only been built on the meta device.
defaults:
  - default
  - _self_

dim: 2560
layers: 30
streams: 4
num_experts: 72
top_k: 6
shared_experts: 2

# Chosen to reach that size, with DeepSeek's vocabulary and routing scores.
hidden_dim: 1536
heads: 32
vocab_size: 129280
score: sigmoid
recompute: true
stream_dtype: bfloat16
