# @package _global_
# Every op on Ascend's fused operators. It has not been run on an NPU, and its rates are not tuned.
model:
  dim: 1024 # the connection's operators take multiples of 64 from 512 to 16384,
  streams: 4 # 4, 6 or 8 streams,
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
