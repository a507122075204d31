"""The versions that two processes compare before they talk."""

RELEASE = "0.1.0"

# New message types and optional fields keep the number. A daemon serves all versions up to its own.
SOCKET_PROTOCOL = 1

# A daemon and its workers must match exactly; an upgrade under a running daemon can part them.
WORKER_PROTOCOL = 3
