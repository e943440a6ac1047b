"""One module a route that generates: from its body to choices, and from their progress to its frames."""
