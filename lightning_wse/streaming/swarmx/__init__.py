"""Data-parallel replicas over ``torch.distributed``. docs/engine.md explains what they share, and how."""
