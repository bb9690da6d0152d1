"""One file a command: options in, calls, printing. Nothing below prints or parses options."""
