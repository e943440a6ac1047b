"""Model runners: each carries out the scheduler's plan for one step."""
