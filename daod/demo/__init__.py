"""`daod demo`: a synthetic street dataset, and a source-only and an adapted training run on it."""
