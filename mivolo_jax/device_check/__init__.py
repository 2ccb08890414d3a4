"""`mivolo check`: a self-test that compares results on the local devices with the CPU."""
