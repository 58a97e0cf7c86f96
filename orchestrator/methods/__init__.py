"""From a recipe to units of work, and from their scores back to one answer."""
