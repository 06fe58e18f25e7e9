"""Convolution, pooling and normalization kernels for channels-last images."""
