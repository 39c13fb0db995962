"""Attention of a few queries over a quantized cache, on any tensor core since Ampere's."""
