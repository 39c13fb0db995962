"""The XLA back end, which serves every device and scheme."""
