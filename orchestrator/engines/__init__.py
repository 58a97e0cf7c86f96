"""Where tasks run: on Ray, or in this process."""
