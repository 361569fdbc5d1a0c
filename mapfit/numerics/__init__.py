"""Numerical tools that know neither graphs nor statistics."""
