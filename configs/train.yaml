defaults:
  - data: default
  - model: default
  - optim: adamw
  - trainer: default
  - logger: null
  - callbacks: null
  - _self_
  - experiment: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run_dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
resume: null # auto: go on from run_dir's last checkpoint, if any; or a checkpoint's path
init_from: null # a run, checkpoint or export that gives the first weights
trust_code: false # let a resume import the classes that the run's saved settings name
compile: false # torch.compile, block by block
checkpoint_blocks: false # activation checkpointing, block by block
max_skipped_steps: 5 # stop after this many non-finite steps in a row
tensorboard: false # the same as logger=tensorboard
logger: {} # logger=csv, logger=[csv,wandb], or +logger.NAME._target_=package.Class
callbacks: {} # callbacks=early-stopping, or +callbacks.NAME._target_=package.Class

checkpoint:
  every: 100 # steps; 0 saves only at the end and on a signal
  keep: 2
  sharded: false # each rank writes its own part, in a folder
  background: false # with sharded: go on training while it is written

health:
  every: 50 # steps between readings of the health metrics; 0 is off

parallel:
  experts: 1 # ranks that shard the experts
  shard: null # ranks that shard all weights and their optimiser state; null is as many as experts
  stages: 1 # ranks in a pipeline
  schedule: 1f1b # or interleaved, or zero-bubble
  stages_per_rank: null # 1 for 1f1b, else 2
  exchange_chunks: 1 # pieces in which tokens travel, each while the experts compute another
  quantize_all: false # also quantise the return trip and both gradient exchanges

sample: # printed at the end
  prompt: "\n"
  tokens: 200
  temperature: 0.8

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
  help:
    app_name: mhc train
    header: Train a language model with mHC and MoE layers. Change a setting with KEY=VALUE; sweep with -m KEY=A,B.
