"""`dbsharp doctor`: real runs that show whether a checkout, or a device, works."""
