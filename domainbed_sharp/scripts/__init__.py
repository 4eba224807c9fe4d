"""One file a command: arguments in, one call, output out. Heavy imports wait until a command runs."""
