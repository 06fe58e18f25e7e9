"""Seeded random graphs. The same code builds them with CNTK 2.7 and with cntk_layers, so it runs on Python 3.6."""

from . import along_axes, on_images, on_samples, with_labels
from .builder import RECIPES, Graph
from .surgery import SurgeryGraph

__all__ = ["RECIPES", "Graph", "SurgeryGraph", "along_axes", "on_images", "on_samples", "with_labels"]
