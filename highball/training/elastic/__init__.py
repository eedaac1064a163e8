"""Training through changes of membership: pausing, and sending the state to a replica that joins."""
