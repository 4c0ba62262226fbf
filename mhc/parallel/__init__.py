"""Expert parallelism: token exchange between ranks, and sharding of a model."""
