"""The first-order classes. Each is a signature over an `Algorithm`, which `reference` declares."""
