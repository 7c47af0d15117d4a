"""Design-space exploration before a build: a model's frame rate and area on each board."""
