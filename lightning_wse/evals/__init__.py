"""Scores a live model on downstream tasks. The callbacks are its public face."""
