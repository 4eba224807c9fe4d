"""Which runs share a row, what each row is called, and what may be put side by side."""
