"""Sweeps. The web server stores files and wishes, and the reconciler makes the trials' jobs and takes their results."""
