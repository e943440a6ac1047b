"""From users' prompt files to training batches."""
