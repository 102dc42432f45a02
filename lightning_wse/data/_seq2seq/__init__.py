"""The data processors of T5 and the original Transformer."""
