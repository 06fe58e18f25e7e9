"""What the CPU and GPU kernels share: the analysis of a JAX function of one row."""
