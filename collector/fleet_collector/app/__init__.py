"""The whole jobs that the daemon and the commands run."""
