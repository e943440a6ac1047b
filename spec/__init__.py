"""The engine: every step extends each sequence by a tree of tokens and keeps one path."""
