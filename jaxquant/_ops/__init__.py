"""The public operations, their gradients and their dispatch."""
