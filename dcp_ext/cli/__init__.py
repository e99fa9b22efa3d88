"""The `dcp-ext` command. Torch is imported only by the commands that need it, as they run."""
