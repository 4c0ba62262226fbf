"""The hyper-connection's ops: reading and writing the streams, and Sinkhorn normalisation."""
