"""Starting a job's workers on this node, watching them, and starting them again."""
