"""The Pallas Mosaic GPU back end."""
