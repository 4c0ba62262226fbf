# @package _global_
# The same text, for the least time to the loss of nanoGPT's CPU recipe.
defaults:
  - shakespeare
  - _self_

model:
  dim: 64
  layers: 2
  heads: 4
  init_std: 0.06
  num_experts: 4
  top_k: 2
  score: softmax
  routed_scale: 1.0

optim:
  lr: 0.03
  adamw_lr: 0.015
  momentum: 0.85
  weight_decay: 0.1
  warmup_steps: 5
  decay_fraction: 0.5

trainer:
  max_steps: 320
