"""What the commands `plan` and `check` work out about a mix before it runs, and how that is printed."""
