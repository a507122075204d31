"""Those who manage a daemon pull, copy, stop and remove its models, and reload its settings."""
