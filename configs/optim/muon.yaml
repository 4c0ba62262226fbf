# Muon for the matrices of attention and the experts, and AdamW for the rest.
defaults:
  - default
  - _self_

name: muon
