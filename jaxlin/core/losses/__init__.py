"""The loss interface, the registry of built-in losses, and one module per loss."""
