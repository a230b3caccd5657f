"""Finding a dataset's files, format and splits from a DATA string."""
