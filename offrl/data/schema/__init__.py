"""What a transition consists of: spaces, a log's names and labels, and limits."""
