"""The socket protocol carries a client's requests and a daemon's answers, in frames."""
