"""The rows as one DataFrame, and the selection rules and statistics on it."""
