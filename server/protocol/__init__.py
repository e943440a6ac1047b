"""The API dialects: from a request's body to engine requests, and from their outputs to a response."""
