"""What all compiler layers share: files, subprocesses, comparisons, devices and resources."""
