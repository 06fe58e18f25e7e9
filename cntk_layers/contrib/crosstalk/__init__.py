"""Watches, saves and compares named values, to move a model between toolkits or find where two differ."""

from cntk_layers.contrib.crosstalk import crosstalk_cntk
from cntk_layers.contrib.crosstalk.base import Crosstalk
from cntk_layers.contrib.crosstalk.layouts import Conv2DArgs, Conv2DAttr, EmbedAttr, RnnArgs, RnnAttr

__all__ = ["Conv2DArgs", "Conv2DAttr", "Crosstalk", "EmbedAttr", "RnnArgs", "RnnAttr", "crosstalk_cntk"]
