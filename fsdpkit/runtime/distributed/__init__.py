"""Process groups, barriers, failures, and what CPU ranks lack."""
