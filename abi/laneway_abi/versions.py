"""Two processes compare these versions before they talk."""

RELEASE = "0.1.0"

# New message types and optional fields keep the number. A daemon serves all versions up to its own.
SOCKET_PROTOCOL = 1

# A daemon and its workers must match exactly; they can differ after an upgrade in place.
WORKER_PROTOCOL = 8
