# @package _global_
# The run that needs no download. Every other experiment asks for a corpus.
data:
  path: null # the source of Python's standard library
