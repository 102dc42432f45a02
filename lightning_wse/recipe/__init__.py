"""Reads recipes in every file form, checks them, and runs their phases on one backend."""
