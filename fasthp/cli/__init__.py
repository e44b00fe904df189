"""The commands: they parse flags, call the library and print. Slow imports wait until the flags are parsed."""
