"""Sweeps: from a spec to jobs, and the launchers that run them."""
