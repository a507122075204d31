"""The worker process: it runs a daemon's plans on an engine."""
