"""The `gemmsmith` command. `app.py` lists its subcommands."""
