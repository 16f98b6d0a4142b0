"""Adapters for other frameworks. Each imports its own, so import only the one that you use."""
