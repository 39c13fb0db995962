"""Choosing a weight's codes better than by rounding each to the nearest. A method is one file."""
