"""Networks at default settings: the package's own, converted ones, and those trained elsewhere."""
