"""Chooses units and their folding for a graph, and sizes the buffers between them."""
