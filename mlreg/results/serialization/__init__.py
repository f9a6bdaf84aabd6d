"""Serialization of results as versioned JSON, without the training rows."""
