"""Platform-specific kernels. Each is tested against the XLA lowering that it replaces."""
