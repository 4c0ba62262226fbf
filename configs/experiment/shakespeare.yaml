# @package _global_
# Tiny Shakespeare, byte by byte, on the tokens of nanoGPT's CPU recipe: 2,000 steps of 12 x 64.
defaults:
  - override /optim: muon

model:
  layers: 4

data:
  path: ???
  val_fraction: 0.1
  seq_len: 64
  batch_size: 24

optim:
  warmup_steps: 20
  schedule: constant-linear
  final_fraction: 0.0

trainer:
  max_steps: 1000
  val_check_interval: 100
  limit_val_batches: null

checkpoint:
  every: 500
