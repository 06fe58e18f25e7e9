"""Ops that differ from CNTK's primitives: how each is decomposed on saving, and folded back on loading."""

from cntk_layers.formats.decompositions import activations, losses, sequences, static, windows
