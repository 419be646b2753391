"""From a recipe, a source and an inventory to a Plan. Nothing here knows about engines."""
