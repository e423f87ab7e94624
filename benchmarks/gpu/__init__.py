"""Time to target and step times on a GPU, against peers in CUDA graphs."""
