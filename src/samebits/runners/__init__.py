"""Other people's runtimes behind one interface. Each is imported only when it is used."""
