"""The worker process runs a daemon's plans on an engine."""
