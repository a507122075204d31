"""Each front door turns its own protocol into requests for a Backend."""
