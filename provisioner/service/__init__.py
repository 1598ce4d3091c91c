"""The running service: its loop, signals, leader election, HTTP server, and its calls to backends."""
