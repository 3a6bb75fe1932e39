"""Builds the catalog graphs that compute a model, for any reader."""
