"""Results, progress display, plots and TensorBoard logging."""
