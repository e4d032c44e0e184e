"""Learn the low-rank Gaussians of the OOD detector, and measure rows against them."""
