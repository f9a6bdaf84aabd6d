"""Maximisation of a likelihood: Newton's method, collinearity and separation."""
