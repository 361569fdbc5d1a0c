"""A problem becomes an objective: its value, gradient, Hessian and row scores, all taken on the graph."""
