"""The rules that `omnistvg check` and preparing apply to a data set."""
