"""What the `nanlab` command does, one subcommand a file."""
