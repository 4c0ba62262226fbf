"""The Hydra program behind `mhc train`: overrides, resumed configs and sweeps."""
