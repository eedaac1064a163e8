"""How workers that step independently exchange their updates: the local-update modes."""
