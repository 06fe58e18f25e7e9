"""Reads CNTK's version 1 (BrainScript) model files."""

from cntk_layers.formats.v1.conversion import convert_network
from cntk_layers.formats.v1.network import SIGNATURE, parse_network
