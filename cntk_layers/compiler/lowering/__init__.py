"""Interprets a program on JAX tracers."""
