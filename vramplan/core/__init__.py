"""What every other package shares: jobs, hardware, shapes, plans, measurements."""
