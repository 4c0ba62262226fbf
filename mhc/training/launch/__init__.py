"""Starting the ranks, and stopping them together."""
