"""What happened inside kernels."""
