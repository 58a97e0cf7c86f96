"""From image files to cached backbone features."""
