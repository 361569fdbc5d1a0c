"""Maximises an objective, and says by position where the maximum is not an ordinary one."""
