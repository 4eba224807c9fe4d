"""The two train loops, and taking one job to `done`."""
