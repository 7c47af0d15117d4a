"""`accelerator_shell`: the adapters between the accelerator and a board's DMAs and processor."""
