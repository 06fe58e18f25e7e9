"""Device-specific lowerings: XLA (the reference), CPU and GPU."""
