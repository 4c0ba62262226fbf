# @package _global_
# A transformers causal LM.
defaults:
  - pretrained-defaults@model
  - _self_

model:
  name: ???

data:
  tokenizer: ${model.name}
