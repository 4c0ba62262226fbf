"""Models on disk: checkpoints and exports."""
