"""The models that one label cluster trains."""
