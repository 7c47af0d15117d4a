"""The typed integer dataflow graph and its NumPy executor."""
