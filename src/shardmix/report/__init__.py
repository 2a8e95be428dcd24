"""What `plan` works out about a run before it starts, and how that is printed."""
