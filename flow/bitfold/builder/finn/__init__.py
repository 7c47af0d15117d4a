"""The back end `finn_hls`. Only the package `worker` imports FINN, and it runs in FINN's own environment."""
