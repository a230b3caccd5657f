"""The functions that the commands call, one file each."""
