"""Image and text models with published weights, built from our layers."""

from cntk_layers.pretrained.resnet import resnet18, resnet50
from cntk_layers.pretrained.transformer import load_transformer

__all__ = ["load_transformer", "resnet18", "resnet50"]
