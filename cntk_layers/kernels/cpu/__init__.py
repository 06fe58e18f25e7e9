"""float32 CPU kernels, generated for each shape with LLVM. They take arrays and return arrays."""
