"""Maximises an objective, and says by position where the maximum is not a regular one."""
