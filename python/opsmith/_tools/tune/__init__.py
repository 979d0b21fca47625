"""What `opsmith tune` does. The races and the store are the engine's."""
