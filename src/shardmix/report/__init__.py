"""Works out what the commands `plan` and `check` say about a mix, and prints it."""
