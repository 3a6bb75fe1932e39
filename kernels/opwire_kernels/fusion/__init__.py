"""Elementwise work as single loops: the fuser, and what both of its emitters share."""
