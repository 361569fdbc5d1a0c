"""PyMC distributions that PyMC lacks. They hold no fitting code."""
