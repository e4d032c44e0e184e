"""All numba code: arrays in, arrays out. Importing a kernel's module loads numba."""
