# @package _global_
# The defaults as they are: a run that needs no download. Every other experiment asks for a corpus.
