"""Tools that came with CNTK beside its core."""

from cntk_layers.contrib import crosstalk, netopt

__all__ = ["crosstalk", "netopt"]
