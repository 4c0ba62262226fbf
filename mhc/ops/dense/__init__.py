"""The reference model's dense ops: linear maps, RMSNorm and attention."""
