"""Who holds each device, according to Kubernetes and Slurm."""
