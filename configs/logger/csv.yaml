csv: # in RUN/csv/version_N, one for each start
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
