"""A GPU benchmark that needs no download: `python -m draftwood.evals.gpu`."""
