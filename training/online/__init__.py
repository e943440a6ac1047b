"""Learning while serving: `draftwood serve --learn DIR`."""
