"""LAMB, RAdam and RangerLars."""
