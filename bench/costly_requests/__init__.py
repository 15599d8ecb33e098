"""What costly requests take from a server, and from its other clients."""
