# The keywords of mhc.models.Transformer.
vocab_size: null # the tokenizer's
dim: 128
layers: 4
heads: 4
connection: mhc # or residual, hc, identity, lite
streams: 4
num_experts: 8
top_k: 2
hidden_dim: 128
shared_experts: 0
quant: int8
recompute: false
stream_dtype: null
score: softmax
capacity_factor: null
