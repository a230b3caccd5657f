"""The files that `daod predict` reads and writes. docs/predict.md describes them."""
