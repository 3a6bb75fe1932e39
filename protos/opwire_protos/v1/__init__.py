"""Generated from protos/opwire/v1 by `make generate`."""
