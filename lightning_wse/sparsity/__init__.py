"""Weight sparsity."""
