"""Reading the log of any run, measuring its curves and drawing them. It reads files only."""
