"""Turns raw text into token files."""
