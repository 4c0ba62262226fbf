# @package _global_
# The first stage of docs/recipe.md: an ordinary pretraining job, at a size for 2 cores.
defaults:
  - override /optim: muon

model:
  dim: 128
  layers: 3
  heads: 4
  kv_heads: 2
  qk_norm: true
  tie_embeddings: true
  dense_layers: 1
  num_experts: 8
  top_k: 2
  hidden_dim: 64
  shared_experts: 1

data:
  path: ???
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  mask_documents: true
  val_fraction: 0.05
  seq_len: 128
  batch_size: 8

optim:
  lr: 0.01
  adamw_lr: 5e-3
  warmup_steps: 20
  schedule: wsd
  decay_fraction: 0.0 # experiment=anneal is the decay
  final_fraction: 0.0

trainer:
  max_steps: 150
  val_check_interval: 50
  limit_val_batches: 2

sample:
  tokens: 40
