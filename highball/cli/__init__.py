"""The `highball` command. Nothing here imports torch before the flags are parsed."""
