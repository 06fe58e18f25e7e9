"""Turns a graph into a pure JAX function."""
