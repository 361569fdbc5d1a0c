"""A PyTensor graph and its data become a program of row expressions."""
