"""Expressions and PyTensor operations become functions that can be called."""
