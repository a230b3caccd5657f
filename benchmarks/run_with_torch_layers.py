"""The `daod` command with torch's CPU convolutions and linear layers in place of daod's kernels."""

from daod_cli import main

from daod.ops import _conv

if __name__ == "__main__":
    assert hasattr(_conv, "_can_use_cpu_kernels"), "the function to replace was renamed"
    _conv._can_use_cpu_kernels = lambda input, weight: False
    main(prog_name="daod")
