"""Building many images, and pushing them."""
