# @package _global_
# Tiny Shakespeare, byte by byte, on as many tokens as nanoGPT's CPU recipe takes: 2,000 steps of 12 x 64.
defaults:
  - override /optim: muon

model:
  layers: 6
  heads: 8
  init_std: 0.05
  num_experts: 8
  top_k: 4
  hidden_dim: 64
  score: sigmoid
  routed_scale: 2.0

data:
  path: ???
  val_fraction: 0.1
  seq_len: 64
  batch_size: 24

optim:
  lr: 0.01
  adamw_lr: 8e-3
  momentum: 0.9
  weight_decay: 0.2
  warmup_steps: 10
  schedule: constant-linear
  decay_fraction: 0.6
  final_fraction: 0.0

trainer:
  max_steps: 1000
  limit_val_batches: null

checkpoint:
  every: 500
