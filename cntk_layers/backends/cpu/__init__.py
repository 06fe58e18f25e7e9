"""The CPU back end: generated kernels, with XLA's code as the fallback."""
