"""Model files."""

from cntk_layers.formats import attributes, weights
from cntk_layers.formats.models import ModelFormat, load_model

__all__ = ["ModelFormat", "load_model"]
