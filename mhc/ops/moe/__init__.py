"""The MoE's ops: dispatch, the experts' matmuls, and combine."""
