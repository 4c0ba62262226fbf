# @package _global_
# A starting point for one 24 GB GPU. It has not been run on one, and its rates are not tuned.
defaults:
  - override /model: gpu
  - override /optim: muon

data:
  path: ???
  seq_len: 1024
  batch_size: 128
  micro_batch_size: 8

optim:
  adamw_lr: 1e-3
  warmup_steps: 200
  schedule: constant-linear

trainer:
  max_steps: 20000
  val_check_interval: 500
  log_every_n_steps: 10

checkpoint:
  every: 500
