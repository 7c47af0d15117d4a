"""The dual-stream paper: classifiers of RGB-D frames."""
