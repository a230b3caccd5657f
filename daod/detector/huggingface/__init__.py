"""The object detectors of the transformers library: `--model hf:ID`."""
