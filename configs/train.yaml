# The keys and their defaults are in mhc/config/schema.py, and `mhc train --help` explains them.
defaults:
  - data: default
  - model: default
  - optim: default
  - trainer: default
  - logger: null
  - callbacks: null
  - run-defaults
  - _self_
  - experiment: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}

hydra:
  # The run folder is made only once the settings have passed their checks, so Hydra makes none.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
  job:
    name: train
    chdir: false
