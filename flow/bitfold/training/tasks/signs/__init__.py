"""The traffic-sign thesis: its classifiers, its sliding-window detector and their data."""
