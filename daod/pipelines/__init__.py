"""Config, presets, the run directory, and one recipe of stages per method."""
