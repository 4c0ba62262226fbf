defaults:
  - default
  - _self_

name: adamw
