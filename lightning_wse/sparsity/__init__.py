"""Model Zoo's algorithms for weight sparsity. `lightning_wse.callbacks.SparsityCallback` applies them."""

from lightning_wse.sparsity._algorithms import GMP, SET, DynamicSparsityAlgorithm, RigL, SparsityAlgorithm, Static

__all__ = ["GMP", "SET", "DynamicSparsityAlgorithm", "RigL", "SparsityAlgorithm", "Static"]
