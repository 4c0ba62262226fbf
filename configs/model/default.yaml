# The keywords of mhc.models.Transformer.
vocab_size: null # the tokenizer's
dim: 128
layers: 2
heads: 4
kv_heads: null # fewer than heads gives grouped-query attention
qk_norm: false
tie_embeddings: false
dense_layers: 0 # this many of the first layers have one SwiGLU and no MoE
dense_hidden_dim: null # null is the width of the experts that a token uses
connection: mhc # or residual, hc, identity, lite
streams: 4
sinkhorn_iters: 20
learned_reduce: false # end with a learned head instead of the streams' mean
single_pass: false # each branch reads with the previous connection's coefficients
recompute: false
stream_dtype: null
rope_base: 10000.0
init_std: 0.02

num_experts: 8
top_k: 2
hidden_dim: 128
shared_experts: 0
quant: int8 # or fp8, none
expert_quant: none # or int8, fp8: the experts' matmuls
experts: null # or your own, as {_target_: package.Name}
swiglu_limit: null

# A router's part is a name, or a name with settings.
score: softmax # or sigmoid, sqrt-softplus
select: top-k # or {name: groups, groups: 4, keep: 2}
hash_layers: 0 # this many of the first MoE layers route by token id
renormalize: true
routed_scale: 1.0
losses: [balance] # or, say, [{name: balance, scope: global, weight: 0.01}, z]
balancer: loss-free # or quantile, {name: loss-free, rate: 0.01}, null
capacity_factor: null # null drops no token
drop_by: position # or score
drop_in_eval: false
