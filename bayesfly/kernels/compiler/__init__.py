"""Compile kernels, keep them between runs, and emit vector code."""
