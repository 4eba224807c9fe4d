"""The cells of the tables, and their layouts as text, Markdown, LaTeX, CSV and JSON."""
