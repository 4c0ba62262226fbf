wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: mhc
  name: null
  offline: false # true writes only to RUN/wandb, for `wandb sync`
