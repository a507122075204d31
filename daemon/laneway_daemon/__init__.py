"""The daemon admits and schedules requests, supervises the workers, and serves the front doors."""
