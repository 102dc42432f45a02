"""Weight streaming for PyTorch Lightning."""
