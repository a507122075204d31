"""A cluster runs on Ray Serve, with HTTP gateways in front of one daemon for each replica."""
