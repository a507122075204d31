"""The front doors: each turns its protocol into requests for a Backend."""
