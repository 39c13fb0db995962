"""What quantizing saved, what it cost, and which layer is to blame."""
