"""The bytes on disk, which `docs/format.md` describes. Nothing here does I/O."""
