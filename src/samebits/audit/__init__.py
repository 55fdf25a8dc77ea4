"""Tests of the promise that users can run: on this engine, on this machine, or on any server."""
