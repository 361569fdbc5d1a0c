"""Scalar expressions: their normal form, their derivatives, and their translation from PyTensor."""

# The table of functions is written in terms of the algebra that reads it, so it is filled in here, before any use.
import mapfit.graph.expression.functions  # noqa: F401
