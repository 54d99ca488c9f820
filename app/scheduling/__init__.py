"""Deciding whether, when and where a request runs."""
