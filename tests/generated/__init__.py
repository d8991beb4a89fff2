"""Generated graphs on every target, against the `reference` back end."""
