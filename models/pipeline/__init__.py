"""Chains of served models and built-in operations."""
