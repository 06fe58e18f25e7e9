"""Device-independent rewrites and analyses of a flat graph."""
