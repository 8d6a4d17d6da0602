"""Out-of-distribution (OOD) scores."""
