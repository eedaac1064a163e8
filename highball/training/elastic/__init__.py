"""Training through changes of membership: pausing, and handing the state to a newcomer."""
