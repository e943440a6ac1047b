"""The GPU benchmark of `draftwood selftest --benchmark`. Its weights are random, so it needs no download."""
