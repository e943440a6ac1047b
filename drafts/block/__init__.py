"""Block drafters, DFlash, DFlash 2 and DSpark: one pass over a token and some masks scores every depth of a tree."""
