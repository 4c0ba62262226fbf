"""Training with Lightning and Hydra. `app.main` is the program; `run.train` runs one job."""
