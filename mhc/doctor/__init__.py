"""`mhc doctor`: which back end runs each op on this machine, how right it is, and how fast."""
