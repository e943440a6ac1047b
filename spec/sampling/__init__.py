"""Choosing tokens: parameters, penalties, grammars and the walk down a verified tree."""
