"""Training between sites, which dial out to one host. `host/`, `site/` and `status/` share the modules here."""
