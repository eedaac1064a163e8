"""The connection between a site and its host: messages, invites, TLS and the gRPC client. It imports no torch."""
