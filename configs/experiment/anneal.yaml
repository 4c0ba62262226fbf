# @package _global_
# The second stage of docs/recipe.md: the first stage's model on other data, while the learning rate falls to 0.
defaults:
  - override /optim: muon

init_from: ??? # gives the model and the tokenizer

data:
  path: ???
  mask_documents: true
  val_fraction: 0.05
  seq_len: 128
  batch_size: 8

optim:
  lr: 0.01
  adamw_lr: 5e-3
  warmup_steps: 3 # the optimiser is new
  schedule: wsd
  decay_fraction: 1.0
  final_fraction: 0.0

trainer:
  max_steps: 30
  val_check_interval: 10
  limit_val_batches: 2

sample:
  tokens: 40
