# About 270 million parameters without the vocabulary, a third of them active for each token.
defaults:
  - default
  - _self_

dim: 768
layers: 12
heads: 12
num_experts: 16
top_k: 4
hidden_dim: 512
shared_experts: 1
recompute: true
stream_dtype: bfloat16
