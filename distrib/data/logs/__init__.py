"""Reading a log: its files, their forms, and which columns and rows count."""
