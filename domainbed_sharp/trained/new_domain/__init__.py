"""`dbsharp predict` and `certify`: from a folder without labels to predictions, an estimate and a certificate."""
