"""Run folders as arrays: every intact record, and what is absent."""
