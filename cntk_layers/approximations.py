"""Approximations of functions that the CPU kernels and CNTK's primitives both lack."""

#: erf(x) = tanh(x * p(x * x)), with a relative error below 2e-7. These are the coefficients of p, highest power first:
#: a minimax fit for |x| up to `ERF_SATURATION`.
ERF_COEFFICIENTS = (1.4185527e-07, -5.6685217e-06, 8.7637556e-05, -0.0006197851, -0.00019183049, 0.102769054, 1.1283792)
#: Above this, erf is 1 in float32.
ERF_SATURATION = 4.0
