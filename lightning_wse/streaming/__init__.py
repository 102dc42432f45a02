"""The streaming engine, in plain PyTorch. It has no public names: use it through ``WSEStrategy``."""
