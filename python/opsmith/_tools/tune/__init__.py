"""This package is `opsmith tune`. The autotuner and its store are the engine's, in src/tune/."""
