"""What is done to finished runs."""
