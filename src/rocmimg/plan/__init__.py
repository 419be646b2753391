"""From a recipe and a base's inventory to a plan and a lock. It knows no engine."""
