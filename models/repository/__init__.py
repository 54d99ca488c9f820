"""Models on disk: their layout and configuration, loading them, and which are served."""
