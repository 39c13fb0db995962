"""Seeing how a function uses its quantized weights."""
