"""The streaming units other than the matrix-vector unit. Each states its own cycles, latency and resources."""
