"""Start, checkpoint, finish: what both train loops call."""
