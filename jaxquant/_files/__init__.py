"""Saving and loading: the stored format, and the safetensors files that hold it."""
