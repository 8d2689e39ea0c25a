"""Local mode: the whole service on one machine, on a Ray that is its own.

The supervisor is the process that the user starts. It never imports Ray, so it always answers a
signal at once. Its child, the driver, starts Ray and deploys the application.
"""
