"""The reference back end: plain JAX code that runs on any device."""
