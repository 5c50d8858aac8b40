"""The `autopar` command. Each subcommand is a module that `main` lists."""
