"""Quantized tensors and models for JAX."""
