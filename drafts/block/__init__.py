"""Block drafters, DFlash and DSpark: one pass over a token and some masks scores every depth of a tree."""
