# Muon for the matrices of attention and the experts; AdamW, with the keys of adamw.yaml, for the rest.
defaults:
  - adamw
  - _self_

name: muon
lr: 0.02
adamw_lr: 3e-3
momentum: 0.95
newton_schulz_steps: 5
