"""Formulas and reductions on a Dask DataFrame, one partition at a time."""
