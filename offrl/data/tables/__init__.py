"""Tables of logged decisions: from cells as people save them to rows in episode order."""
