"""Makes a copy of an image that holds one arch's GPU code. docs/slim.md has the rules."""
