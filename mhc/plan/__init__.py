"""`mhc plan`: the memory, FLOPs and traffic of a run, from its config alone."""
