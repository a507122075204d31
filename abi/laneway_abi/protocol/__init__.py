"""The socket protocol: frames, a client's requests, and a daemon's answers."""
