"""The fire-module thesis: its CIFAR-10 classifiers, its two detectors and their data."""
