"""What is known about images, as data. Nothing here runs an engine."""
