"""Memory limits. They are enforced in the allocator, so no temporary and no view escapes them."""
