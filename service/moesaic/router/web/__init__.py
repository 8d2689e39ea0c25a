"""What all the HTTP APIs share: reading JSON, running a request, and errors."""
