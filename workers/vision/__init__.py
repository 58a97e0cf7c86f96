"""From image bytes to frozen backbone features."""
