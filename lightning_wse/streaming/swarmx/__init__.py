"""Data-parallel replicas over ``torch.distributed``. docs/architecture.md explains what they share, and how."""
