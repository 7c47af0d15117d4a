"""A build: its config, steps, back ends, output directory and deployment package."""
