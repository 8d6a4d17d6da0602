"""`fit(method="auto")` against the best of its rivals, with its ablation."""
