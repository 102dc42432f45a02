"""Follows an ordinary loader without changing what it yields, so that a new process can return to the same place."""
