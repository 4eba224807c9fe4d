"""`dbsharp landscape`: the loss around, between and among trained models."""
