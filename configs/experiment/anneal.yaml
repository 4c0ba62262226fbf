# @package _global_
# The second stage of docs/recipe.md: the same model on other data, while the rate falls to 0.
defaults:
  - pretrain
  - _self_

init_from: ???

optim:
  warmup_steps: 3 # the optimiser is new
  decay_fraction: 1.0

trainer:
  max_steps: 30
  val_check_interval: 10
