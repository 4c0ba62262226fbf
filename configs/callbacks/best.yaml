best: # the weights with the lowest validation loss, for load_model and init_from
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: null # RUN/lightning
  filename: best
  monitor: val_loss
  save_weights_only: true
  enable_version_counter: false
