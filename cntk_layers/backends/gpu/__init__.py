"""The GPU back end: lowerings that need few kernel launches and little synchronization with the host."""
