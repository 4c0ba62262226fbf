# @package _global_
# A transformers causal LM.
model:
  name: ??? # a hub name, or a folder that save_pretrained wrote
  connections:
    kind: null # mhc, hc, identity or lite puts a connection around each attention and MLP
    streams: 4
    sinkhorn_iters: 20
  upcycle: # +model.upcycle.NAME=VALUE passes other keywords to upcycle_model
    num_experts: null # a number turns each MLP into an MoE of that many experts
    top_k: 2

data:
  tokenizer: ${model.name}
