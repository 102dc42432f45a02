"""Decoders that are shown images."""
