"""LLVM code generation, and the foreign function interface through which XLA calls a kernel."""
