"""UNet, and its metrics."""
