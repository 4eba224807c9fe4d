"""One HTML page with the findings, the tables and the figures."""
