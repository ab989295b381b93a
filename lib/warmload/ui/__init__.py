"""The panel and the HTTP routes, shared by every host."""
