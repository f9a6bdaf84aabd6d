"""Conversion of a user's table, from any library, to validated columns."""
