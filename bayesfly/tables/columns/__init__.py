"""Read tables, arrays, sparse matrices and dicts as rows of numbers and keys."""
