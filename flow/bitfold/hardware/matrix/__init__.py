"""The matrix-vector unit, for convolutions and matrix products, and its product circuits."""
