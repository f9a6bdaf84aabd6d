"""Formulas: from text and a table to a model frame."""
