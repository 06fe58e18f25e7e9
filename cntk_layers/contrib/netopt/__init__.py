"""Makes trained models smaller and faster: low-rank Dense layers, and convolutions of single bits."""

from cntk_layers.contrib.netopt import custom_convolution_ops, factorization, quantization
