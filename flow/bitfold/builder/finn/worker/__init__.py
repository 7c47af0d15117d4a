"""FINN's hardware layers, their folding and their estimates. These modules run in FINN's own environment."""
