"""Data sets, recipes, the training loop and evaluation. Each publication has its own package in `tasks`."""
