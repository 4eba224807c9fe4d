"""Start, checkpoint, finish: what both engines call."""
