"""Saving, restoring and isolating weights, modes and generators."""
