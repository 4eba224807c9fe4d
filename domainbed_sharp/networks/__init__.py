"""Where a network comes from, and its arithmetic."""
