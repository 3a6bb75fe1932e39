"""The `opwire.v1` messages, and the one codec between them and plain objects."""
