"""`draftwood run-batch`: a file of requests, answered by the server's own code with no HTTP."""
