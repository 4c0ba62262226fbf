# @package _global_
# Every op on Ascend's fused operators. It has not been run on an NPU, and its rates are not tuned.
model:
  dim: 1024 # on every chip, the connection's operators take multiples of 128 from 512 to 16384,
  streams: 4 # 4 streams,
  sinkhorn_iters: 20 # exactly 20 rounds,
  stream_dtype: bfloat16 # and no fp32 streams
  layers: 12
  heads: 16
  num_experts: 16
  top_k: 4
  hidden_dim: 512
  shared_experts: 1
  recompute: true

data:
  path: ???
  seq_len: 1024
  batch_size: 128
  micro_batch_size: 8

optim:
  lr: 6e-4
  warmup_steps: 200

trainer:
  accelerator: npu
  precision: bf16-mixed
  max_steps: 20000
  val_check_interval: 500
  log_every_n_steps: 10

checkpoint:
  every: 500
