# @package _global_
# Deep and narrow (24 sublayers), to compare the connections on a CPU. docs/ablation.md has the sweep.
data:
  path: ???
  val_fraction: 0.02
  seq_len: 64
  batch_size: 8

model:
  dim: 64
  layers: 12
  heads: 2
  num_experts: 4
  top_k: 2
  hidden_dim: 32

optim:
  lr: 6e-3 # high, so that the mixing matrices move in so few steps
  warmup_steps: 30
  schedule: constant-linear

trainer:
  max_steps: 300
  val_check_interval: 100
  limit_val_batches: 8

health:
  every: 15

checkpoint:
  every: 0

sample:
  tokens: 0
