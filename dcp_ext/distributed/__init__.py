"""The three ways to talk to other ranks: collectives, the Store, and point to point."""
