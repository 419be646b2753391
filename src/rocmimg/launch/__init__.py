"""Starting images on a GPU node."""
