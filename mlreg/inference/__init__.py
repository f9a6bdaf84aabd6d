"""Covariances, tests, intervals, effects and diagnostics, for any likelihood."""
