"""The run folder and its checkpoints: saving, resuming and `init_from`."""
